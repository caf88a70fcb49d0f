"""Installs diag.pth beside the package, which pyproject.toml has no way to say."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py
from setuptools.command.editable_wheel import editable_wheel

HOOK = Path(__file__).with_name("diag.pth")


class BuildWithHook(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            self.copy_file(str(HOOK), str(Path(self.build_lib, HOOK.name)))


class EditableWithHook(editable_wheel):
    def _run_build_commands(self, name: str, unpacked_wheel: str, *args: str) -> object:
        self.copy_file(str(HOOK), str(Path(unpacked_wheel, HOOK.name)))
        return super()._run_build_commands(name, unpacked_wheel, *args)


setup(cmdclass={"build_py": BuildWithHook, "editable_wheel": EditableWithHook})
