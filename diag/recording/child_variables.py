"""The environment variables that make a child's Python import diag_start_up. Every process of a job imports this."""

import os

FOLDER = os.path.join(os.path.dirname(__file__), "script", "start_up")
SETTINGS_VARIABLE = "DIAG_RUN_SETTINGS"
HOOK_VARIABLE = "DIAG_RUN_HOOK"  # diag.pth imports from the folder that it names


def variables_for(settings: str, has_hook: bool, users_path: str | None) -> dict[str, str]:
    """Without the hook, which only an installed diag has, sitecustomize must do. A shell can see and lose that."""
    if has_hook:
        return {SETTINGS_VARIABLE: settings, HOOK_VARIABLE: FOLDER}
    return {SETTINGS_VARIABLE: settings, "PYTHONPATH": FOLDER + (os.pathsep + users_path if users_path else "")}
