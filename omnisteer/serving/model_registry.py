"""The modes that a server offers, and the method for each request."""

import logging
import threading
from functools import lru_cache

from omnisteer.bench.mode_specs import ModeSpec, parse_modes
from omnisteer.engine.model_context import AdapterContext
from omnisteer.engine.modes import setup_method
from omnisteer.errors import OmnisteerError
from omnisteer.methods import MODES, Method, get_method_class, make_method
from omnisteer.methods.context import CalibrationRequiredError
from omnisteer.methods.registry import load_entry_points
from omnisteer.modalities import MODALITIES
from omnisteer.serving.access import Access
from omnisteer.serving.errors import ApiError
from omnisteer.serving.request import ChatRequest

_METHOD_CACHE_SIZE = 32
_WARMUP_QUESTION = "Which of the two came first?"


def parse_mode(text: str) -> ModeSpec:
    """The mode and options of `text`, such as `contrastive:alpha=1`."""
    if "focus" in (spec := parse_modes([text])[text.strip()]).options:
        raise OmnisteerError(f"The server takes no focus in the mode {text!r:.80}. Set the request's field `focus`.")
    return spec


class ServedModelRegistry:
    """Sets up methods for the model of `context`, which is served as `name`. Thread-safe.

    Args:
        default: For a request that names no mode. One that names a mode starts from that mode's own defaults.
        allow_calibration: Let a request start a calibration. That of `default` runs here in any case.
        fixed_mode: Refuse requests that name another mode, or any option.
    """

    def __init__(
        self,
        context: AdapterContext,
        *,
        name: str,
        default: ModeSpec,
        access: Access,
        allow_calibration: bool = False,
        fixed_mode: bool = False,
    ) -> None:
        self.name, self.access = name, access
        self._context, self._default, self._is_mode_fixed = context, default, fixed_mode
        self._setup_lock = threading.Lock()
        # Requests with the same method object are combined in one call.
        self._get_named_method = lru_cache(_METHOD_CACHE_SIZE)(lambda text: self._setup_method(parse_mode(text)))
        self._default_method = self._setup_method(default)
        _warm_up_router(self._default_method)
        load_entry_points()
        context.allows_calibration = False
        self._modes = (
            [default.mode] if fixed_mode else [one for one in MODES if self._is_offered(one, allow_calibration)]
        )
        context.allows_calibration = allow_calibration

    def list_model_names(self) -> list[str]:
        """The names that work without options, except the controls."""
        return [self.name, *(f"{self.name}:{mode}" for mode in self._modes)]

    def build_not_found_error(self, name: str) -> ApiError:
        message = f"There is no model {name!r:.100} here. Ask for {self.name} or {self.name}:MODE."
        return ApiError(message, status=404, param="model", code="model_not_found")

    def select_method(self, chat: ChatRequest) -> Method:
        """The method that `chat` asks for, after its `setup`. This blocks while a calibration that it needs runs."""
        text = self._get_mode_text(chat)
        if not text and not chat.mode_options:
            return self._default_method
        mode, _, settings = (text or self._default.mode).strip().partition(":")
        file_loaders, options = get_method_class(mode).get_file_loaders(), dict(chat.mode_options)
        for name in file_loaders.keys() & {setting.partition("=")[0].strip() for setting in settings.split(",")}:
            # parse_mode would open the file.
            raise ApiError(f"Send {name} as a parameter of its own, through extra_body.", param=name)
        for name in file_loaders.keys() & options.keys():
            options[name] = file_loaders[name](self.access.resolve_path(str(options[name])))
        try:
            if not options:
                return self._get_named_method(text)
            spec = parse_mode(text) if text else self._default
            return self._setup_method(ModeSpec(spec.mode, spec.options | options))
        except CalibrationRequiredError as error:
            message = f"{error} Start the server with this --mode and its options, or with --allow-calibration."
            raise ApiError(message, status=403, code="not_allowed") from None

    def _get_mode_text(self, chat: ChatRequest) -> str | None:
        """The mode that `chat` names, with any options after a colon. None stands for the default."""
        if chat.model != self.name and not chat.model.startswith(f"{self.name}:"):
            raise self.build_not_found_error(chat.model)
        suffix = chat.model[len(self.name) + 1 :]
        if suffix and chat.mode not in (None, suffix):
            raise ApiError("The model's name and `mode` give different modes. Give one.", param="mode")
        text = suffix or chat.mode
        if self._is_mode_fixed and (chat.mode_options or text not in (None, self._default.mode)):
            message = (
                f"This server's mode is fixed to {self._default.mode}. Send no other mode, and none of its options."
            )
            raise ApiError(message, status=403, param="mode", code="not_allowed")
        return None if self._is_mode_fixed else text

    def _setup_method(self, spec: ModeSpec) -> Method:
        """The default mode's files serve every mode that has the same loader."""
        shared_loaders = MODES[self._default.mode].file_options.items() & MODES[spec.mode].file_options.items()
        files = {name: self._default.options[name] for name, _ in shared_loaders if name in self._default.options}
        method = make_method(spec.mode, **files | spec.options)
        with self._setup_lock:
            return setup_method(method, self._context)

    def _is_offered(self, mode: str, allow_calibration: bool) -> bool:
        try:
            return not MODES[mode].is_control and bool(self._get_named_method(mode))
        except CalibrationRequiredError:
            return allow_calibration
        except OmnisteerError:
            return False


def _warm_up_router(method: Method) -> None:
    """Load or download what `method.focus` needs. If that fails, each request that needs it tries again."""
    try:
        if method.reads_question:
            method.focus(_WARMUP_QUESTION, frozenset(MODALITIES))
    except OmnisteerError as error:
        logging.getLogger(__name__).warning("Mode %s cannot infer the focus yet: %s", method.name, error)
