"""The checks of one architecture. Each does the same with and without aimdo, and compares the bits."""

import copy
import random
import tempfile
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy
import torch
import transformers

import aimdo
from aimdo.loading import library as library_loader
from aimdo.loading.modes import DefaultDevice, MetaParameters
from aimdo.models.internals import as_parameter
from aimdo.models.subclasses import offloaded_weights
from aimdo.models.tensor import become
from tests.models.comparison import differences, tensors, watching_the_process

MOST_PARAMETERS = 16_000_000
PAGE = 4096


class Skipped(Exception):
    """The plain model cannot do it."""


class Wrong(Exception):
    """aimdo gave something else."""


class Loaded(NamedTuple):
    """What the library's own `from_pretrained` made of a folder."""

    folder: str
    model: torch.nn.Module
    tensors: dict


@contextmanager
def plainly():
    try:
        yield
    except Exception as error:
        raise Skipped(f"{type(error).__name__}: {error}") from error


def seed():
    torch.manual_seed(0)
    numpy.random.seed(0)
    random.seed(0)


def results(value, name="output", depth=0):
    """The tensors in an output, by their place in it. Caches and distributions are looked into."""
    if isinstance(value, torch.Tensor):
        return {name: value}
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    if depth > 5 or isinstance(value, torch.nn.Module | type):
        return {}
    return {k: x for key, each in members.items() for k, x in results(each, f"{name}.{key}", depth + 1).items()}


def compare(found, expected):
    if wrong := differences(found, expected):
        raise Wrong(f"{wrong[0]} ({len(wrong)} of {len(expected)} differ)")


def call(model, arguments, method="forward", **options):
    seed()
    function = model if method == "forward" else getattr(model, method)
    if not (found := results(function(**copy.deepcopy(arguments), **options))):
        raise ValueError("no tensor came back")
    return found


def accepted(library, model, method="forward", **options):
    """The first of the library's inputs that the plain model takes."""
    for arguments in library.inputs(model, method):
        with suppress(Exception):
            call(model, arguments, method, **options)
            return arguments
    return None


def smallest(library, name):
    """The first model that runs, or else the first that can be built, and its input."""
    built = []
    for build in library.builders(name):
        with suppress(Exception):
            with suppress(RuntimeError, NotImplementedError), DefaultDevice("meta"), MetaParameters():
                if sum(parameter.numel() for parameter in build().parameters()) > MOST_PARAMETERS:
                    continue
            seed()
            model = build().eval()
            for parameter in filter(torch.is_floating_point, model.parameters()):
                parameter.add_(torch.randn_like(parameter), alpha=0.02)  # a layer of zeros would hide an error
            if (arguments := accepted(library, model)) is not None:
                return model, arguments
            built.append(model)
        if len(built) == 3:
            break
    if not built:
        raise Skipped("no small config builds it")
    return built[0], None


class Subject:
    """A plain model, and an offloaded copy of which at most half is resident."""

    CHECKS = ("forward", "generate", "backward", "save", "load", "load_half", "weights")

    def __init__(self, library, name, folder):
        with plainly():
            self.plain, self._arguments = smallest(library, name)
            self._copy = copy.deepcopy(self.plain)
        self._library, self._kind, self._folder = library, type(self.plain), Path(folder)
        self._is_transformers = isinstance(self.plain, transformers.PreTrainedModel)
        self._pager, self._model = aimdo.init("cpu", page_size=PAGE), None

    @property
    def arguments(self):
        if self._arguments is None:
            raise Skipped("no input was found")
        return self._arguments

    @property
    def model(self):
        if self._model is None:
            self._model = self._squeezed(aimdo.offload(self._copy, device="cpu"))
        return self._model

    def _squeezed(self, model):
        sizes = [weight.nbytes for weight in offloaded_weights(model)]
        if not sizes:
            raise Skipped("it has no weight to page")
        self._pager.budget = max(sum(sizes) // 2, max(sizes) + 2 * PAGE)
        return model

    def _same(self, action, times=1):
        with plainly():
            expected = action(self.plain)
        for _ in range(times):
            if differences(found := action(self.model), expected):
                if differences(action(self.plain), expected):
                    raise Skipped("the plain model does not repeat itself")
                compare(found, expected)

    def forward(self):
        arguments = self.arguments
        self._same(lambda model: call(model, arguments), times=2)  # the second follows a learned order
        self._pager.vbars[0].set_watermark(0)  # the part that the input reaches may have fitted
        self._same(lambda model: call(model, arguments))
        self._pager.vbars[0].prioritize()
        for method in "get_image_features", "get_audio_features":  # towers that a text alone does not reach
            if hasattr(self.plain, method) and (found := accepted(self._library, self.plain, method)):
                self._same(lambda model, found=found, method=method: call(model, found, method))

    def generate(self):
        if not (self._is_transformers and self.plain.can_generate()):
            raise Skipped("it does not generate")
        options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
        if self.plain.config.is_encoder_decoder and self.plain.generation_config.decoder_start_token_id is None:
            options["decoder_start_token_id"] = 0
        arguments = self.arguments
        self._same(lambda model: call(model, arguments, "generate", **options))

    def backward(self):
        def gradients(model):
            with torch.enable_grad():
                outputs = [each for each in call(model, arguments).values() if each.requires_grad]
                sum(each.nan_to_num().clamp(-9, 9).sin().sum() for each in outputs).backward()
            found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
            model.zero_grad()
            return found

        arguments = self.arguments
        self._same(gradients)

    def _saved(self, model, is_published=True):
        """In the form that transformers publishes, or in the one that the model has."""
        folder = tempfile.mkdtemp(dir=self._folder)
        model.save_pretrained(folder, **{"save_original_format": is_published} if self._is_transformers else {})
        return folder

    def _loaded(self, folder, dtype):
        seed()
        torch.use_deterministic_algorithms(True, warn_only=True)  # `torch.empty` gives NaN, or the largest integer
        try:
            model = self._kind.from_pretrained(folder, dtype=dtype)
        finally:
            torch.use_deterministic_algorithms(False)
        # What the library leaves uninitialized has no right value.
        values = {name: x.to("meta") if _is_uninitialized(x) else x.detach() for name, x in tensors(model).items()}
        return Loaded(folder, model, values)

    @cached_property
    def _published(self):
        with plainly():
            return self._loaded(self._saved(self.plain), torch.float32)

    @cached_property
    def _unconverted(self):
        with plainly():
            return self._saved(self.plain, is_published=False)

    def save(self):
        expected = self._published.tensors
        compare(self._loaded(self._saved(self.model), torch.float32).tensors, expected)

    def _same_model(self, reference, load):
        self._pager.budget = None
        seed()
        spy = mock.patch.object(library_loader, "load", wraps=library_loader.load)
        with watching_the_process() as changed, spy as left:
            model = load(reference.folder)
        self._was_left_to_library = left.called
        if changed and not left.called:  # the library's own loader does change the process
            raise Wrong(f"loading changed {sorted(changed)}")
        if type(model) is not type(reference.model):
            raise Wrong(f"it is a {type(model).__name__}, not a {type(reference.model).__name__}")
        compare(tensors(model), reference.tensors)
        return model

    def _from_pretrained(self, reference, dtype):
        """Both as aimdo chooses, and by the library's loader, which a keyword of the library's calls for."""
        load = partial(aimdo.from_pretrained, self._kind, dtype=dtype, device="cpu")
        self._same_model(reference, partial(load, use_safetensors=True))
        return self._same_model(reference, load)

    def load(self):
        reference = self._published
        model = self._from_pretrained(reference, torch.float32)
        if any(each.is_meta for each in reference.tensors.values()):
            return
        for parameter in () if self._was_left_to_library else reference.model.parameters():
            parameter.data = parameter.clone()  # aligned as torch aligns, not as the file does
        with suppress(Skipped):
            with plainly():
                expected = call(reference.model, self.arguments)
            compare(call(self._squeezed(model), self.arguments), expected)

    def load_half(self):
        """In float16, in which the libraries keep the most in float32."""
        with plainly():
            reference = self._loaded(self._unconverted, torch.float16)
        self._from_pretrained(reference, torch.float16)

    def weights(self):
        """`offload(weights=)`, of the library's model in bfloat16 with its tensors moved to the meta device."""
        with plainly():
            reference = self._loaded(self._unconverted, torch.bfloat16)
            if self._is_transformers:  # some edit what they load, and `weights` gives what is in the files
                reference.model.load_state_dict(self.plain.state_dict(), strict=False)
        model = reference.model
        for module in model.modules():
            vars(module).update({name: x.to("meta") for name, x in vars(module).items() if torch.is_tensor(x)})
        for tensor in [*model.parameters(), *model.buffers()]:
            empty = torch.empty_like(tensor, device="meta")
            become(tensor, as_parameter(empty) if isinstance(tensor, torch.nn.Parameter) else empty)
        self._same_model(reference, lambda folder: aimdo.offload(model, weights=folder, device="cpu"))


def _is_uninitialized(tensor):
    if tensor.is_meta or not tensor.numel() or tensor.is_complex() or tensor.dtype is torch.bool:
        return False
    return bool((tensor.isnan() if tensor.is_floating_point() else tensor == torch.iinfo(tensor.dtype).max).all())
