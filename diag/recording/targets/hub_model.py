"""hf: targets: a transformers model, with inputs of the right kind."""

import inspect
import statistics
import time
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from diag.errors import DiagError
from diag.recording.hooks.thunder_repairs import disable_kv_cache
from diag.recording.instruments.accelerator import synchronize
from diag.recording.options import Options
from diag.recording.targets.hub import MODEL_FILE_HINT, loading, where_to_initialise
from diag.recording.targets.workload import Workload, seed_everything

DEFAULT_SEQ_LEN = 128
DEFAULT_AUDIO_SAMPLES = 16_000
_DECODER_LEN_FOR_SPEECH = 16


def load_model(name: str, options: Options, device: torch.device) -> Workload:
    remote = {"trust_remote_code": options.trust_remote_code}
    dtype = getattr(torch, options.dtype or "float32")
    with loading(f"hf:{name}"):
        config = transformers.AutoConfig.from_pretrained(name, **remote)
        kind = _model_class(config, options)
        seed_everything(options.seed)
        if not options.random_weights:
            model = kind.from_pretrained(name, dtype=dtype, **remote)
        else:
            with where_to_initialise(options, device):
                is_auto = hasattr(kind, "from_config")
                model = (
                    kind.from_config(config, dtype=dtype, **remote)
                    if is_auto
                    else kind._from_config(config, dtype=dtype)
                )
    model.to(device)
    seed_everything(options.seed)
    inputs = {
        key: value.to(device, dtype if value.is_floating_point() else None)
        for key, value in _inputs(model, options).items()
    }
    workload = Workload(model, [inputs], hint=MODEL_FILE_HINT, work_per_step={"samples": options.batch_size or 1})
    if options.task == "generate":
        return _generating(workload, options, device)
    disable_kv_cache(model)  # one pass has no use for it, and several backends cannot return it
    if options.task == "forward":
        return workload.for_inference()
    if model.can_generate() and "labels" in inspect.signature(model.forward).parameters:
        inputs["labels"] = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    return workload.for_training()


def _model_class(config: Any, options: Options) -> Any:
    saved = getattr(transformers, (config.architectures or [""])[0], None)
    if saved and (options.task != "generate" or saved.can_generate()):
        return saved
    own_code = [name for name in getattr(config, "auto_map", {}) if name.startswith("AutoModel")]
    if own_code and options.trust_remote_code:
        return getattr(transformers, max(own_code, key=lambda name: name.endswith("LM")))
    kind = type(config)
    if kind in modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return transformers.AutoModelForSpeechSeq2Seq
    if kind in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    if kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING and kind not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if options.task == "generate":
        raise DiagError(f"A {config.model_type} model does not support generate(). Use --task forward.")
    return transformers.AutoModel


def _inputs(model: Any, options: Options) -> dict[str, torch.Tensor]:
    config, batch, main = model.config, options.batch_size or 1, model.main_input_name
    text = config.get_text_config()
    length = options.seq_len
    if main == "input_ids":
        limit = getattr(text, "max_position_embeddings", None) or 2**31
        room = limit - (options.new_tokens if options.task == "generate" and not config.is_encoder_decoder else 0)
        length = length or min(DEFAULT_SEQ_LEN, room)
        if not 0 < length <= room:
            raise DiagError(
                f"The sequence, with any new tokens, is longer than the model's {limit} positions. Lower --seq-len or "
                "--new-tokens."
            )
        inputs = {main: _tokens(text, batch, length), "attention_mask": _mask(model, batch, length, options)}
    elif main == "pixel_values":
        inputs = {main: _images(config, batch, options)}
    elif main == "input_values":
        inputs = {main: torch.randn(batch, length or DEFAULT_AUDIO_SAMPLES)}
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        inputs = {main: torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)}
    else:
        raise DiagError(f"diag cannot make inputs for {type(model).__name__}, which takes {main}. {MODEL_FILE_HINT}")
    if options.image_size and main != "pixel_values" and not hasattr(config, "vision_config"):
        raise DiagError("--image-size is for models that take images.")
    if options.padded and "attention_mask" not in inputs:
        raise DiagError("--padded is for models that take text.")
    if main == "input_ids" and hasattr(config, "vision_config") and not model.can_generate():  # CLIP and its kin
        inputs["pixel_values"] = _images(config, batch, options)
    if config.is_encoder_decoder and model.can_generate() and options.task != "generate":
        decoder = getattr(config, "decoder", config)
        inputs["decoder_input_ids"] = _tokens(decoder, batch, length or _DECODER_LEN_FOR_SPEECH)
    elif options.seq_len and main in ("pixel_values", "input_features"):
        raise DiagError(f"--seq-len would change nothing: {type(model).__name__} takes inputs of a fixed size.")
    return inputs


def _tokens(config: Any, batch: int, length: int) -> torch.Tensor:
    return torch.randint(min(5, config.vocab_size - 1), config.vocab_size, (batch, length))  # past the special ones


def _processors_size(name: str) -> int | tuple[int, int] | None:
    """A model's config often keeps the size of its first training, where its processor has the one in use."""
    from transformers.image_processing_base import ImageProcessingMixin

    try:
        settings = ImageProcessingMixin.get_image_processor_dict(name)[0]
    except (OSError, ValueError):
        return None
    size = (settings.get("do_center_crop", True) and settings.get("crop_size")) or settings.get("size")
    if isinstance(size, dict):
        return (size["height"], size["width"]) if "height" in size else size.get("shortest_edge")
    return size if isinstance(size, int) else None


def _images(config: Any, batch: int, options: Options) -> torch.Tensor:
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    size = options.image_size or _processors_size(config.name_or_path) or getattr(vision, "image_size", 224)
    return torch.randn(batch, getattr(vision, "num_channels", 3), *((size, size) if isinstance(size, int) else size))


def _mask(model: Any, batch: int, length: int, options: Options) -> torch.Tensor:
    mask = torch.ones(batch, length, dtype=torch.long)
    if options.padded:
        for row in range(batch):  # from a little padding up to half the length
            mask[row, length - max((row + 1) * length // (2 * batch), length > 1) :] = 0
    decoder_only = model.can_generate() and not model.config.is_encoder_decoder
    return mask.flip(1) if decoder_only else mask


class _TokenClock:
    """A streamer. It is given the prompt first, then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class _StaticGeneration:
    """Generates as transformers does when it compiles: an eager prefill, and one cache for every call.

    The cache is allocated during the prefill, and marked as static only outside compiled code. Without that mark, or
    with a new cache for each call, no CUDA graph of the decode can replay.
    """

    def __init__(self, workload: Workload) -> None:
        self._cache: Any = None
        self._prefilled = False
        workload.uses_backend = self._is_decoding
        workload.notes.append(
            "With a static cache, the backend runs only the decode steps. The prefill runs in eager mode."
        )

    def _is_decoding(self) -> bool:
        is_decoding, self._prefilled = self._prefilled, True
        return is_decoding

    def __call__(self, model: Any, **given: Any) -> Any:
        self._prefilled = False
        if self._cache is None:
            output = model.generate(**given, cache_implementation="static", return_dict_in_generate=True)
            self._cache = output.past_key_values
            return output.sequences
        self._cache.reset()
        return model.generate(**given, past_key_values=self._cache, cache_implementation=None)


def _generating(workload: Workload, options: Options, device: torch.device) -> Workload:
    settings: dict[str, Any] = {"do_sample": False, "num_beams": 1, "max_new_tokens": options.new_tokens}
    # transformers compiles by itself with a static cache, which would make `eager` something else.
    settings |= {"min_new_tokens": options.new_tokens, "disable_compile": True}
    generate = _StaticGeneration(workload) if options.static_cache else lambda model, **given: model.generate(**given)

    def step(model: Any, inputs: dict[str, Any], **more: Any) -> Any:
        return generate(model, **inputs, **settings, **more)

    def first_token() -> dict[str, float]:
        waits = []
        for _ in range(3):
            clock = _TokenClock()
            synchronize(device)
            began = time.perf_counter()
            step(workload.model, workload.inputs[0], streamer=clock)
            waits.append(clock.times[1] - began)
        return {"first_token_us": statistics.median(waits) * 1e6}

    workload.step, workload.measure, workload.generates = step, first_token, True
    workload.work_per_step["tokens"] = options.new_tokens * (options.batch_size or 1)
    return workload.for_inference()
