"""Switches a transformers or diffusers model between plain attention and SDPA."""

from typing import Any

from diag.errors import Unavailable
from diag.recording.backend_names import parse_backend
from diag.recording.backends.context import Context


def apply(context: Context, name: str) -> None:
    wanted = "sdpa" if name == "sdpa" else "eager"
    parts = [part for module in context.workload.modules() for part in module.modules()]
    models = [part for part in parts if hasattr(type(part), "set_attn_implementation")]
    denoisers = [part for part in parts if hasattr(type(part), "set_attn_processor")]
    before = _implementations(models, denoisers)
    for model in models:  # T5's stacks hold copies of the config, so each needs telling
        try:
            model.set_attn_implementation(wanted)
        except ValueError:
            raise Unavailable(f"{type(model).__name__} does not support {wanted} attention in transformers.") from None
    for denoiser in denoisers:
        from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0

        plain = (AttnProcessor, AttnProcessor2_0)
        if all(type(processor) in plain for processor in denoiser.attn_processors.values()):
            denoiser.set_attn_processor(plain[wanted == "sdpa"]())
    after = _implementations(models, denoisers)
    if not before:
        context.no_effect(name, "the model has no attention that transformers or diffusers can switch")
    elif wanted not in after:
        context.no_effect(name, f"the model still uses {', '.join(sorted(after))} attention")
    elif before == after and not _is_contrasted(context, name):
        context.no_effect(name, f"the model already used {wanted} attention, so this is the same as eager")
    context.recorder.evidence.environment["attention"] = ", ".join(sorted(after)) or "the model's own"


def _is_contrasted(context: Context, name: str) -> bool:
    """The model's default attention is a real choice where another backend of the run has the other kind."""
    stages = (stage for spec in context.peers for stage in parse_backend(spec))
    return any(backend.module == "attention" and other != name for other, backend in stages)


def _implementations(models: list[Any], denoisers: list[Any]) -> set[str]:
    processors = {type(processor).__name__ for denoiser in denoisers for processor in denoiser.attn_processors.values()}
    named = {"AttnProcessor": "eager", "AttnProcessor2_0": "sdpa"}
    return {str(model.config._attn_implementation) for model in models} | {named.get(p, p) for p in processors}
