"""Keras 3: a model as its configuration and all its variables, with its parts still its own.

Keras pickles each object as a file of its own. That knows no class from a cell, has neither the
history nor the state of dropout's generators, and makes `optimizer` a stranger to `model`.
"""

import importlib
import inspect
import math
import operator
import sys
from collections.abc import Callable, Collection
from types import FunctionType
from typing import Any

from colab_persist_ext.vm.libraries.library import Contents, Library, Options, Training
from colab_persist_ext.vm.reduction import Call, Reduction, Sender, is_in_notebook, with_state

_PLAIN = (bool, int, float, str)
_MADE_ANEW = ("_jax_", "_eval_", "_torch_params", "_compiled_", "_initial_")
_REPORTERS = ("CSVLogger", "ProgbarLogger", "RemoteMonitor", "TensorBoard")
_TRACKED = (
    *("_variables", "_trainable_variables", "_non_trainable_variables"),
    *("_layers", "_metrics", "_seed_generators"),
)


def _reduce(value: Any, sender: Sender) -> Reduction | None:
    keras = sys.modules["keras"]
    if isinstance(value, keras.Loss):
        return with_state(value, dict(vars(value)))
    if not isinstance(value, keras.Layer | keras.Optimizer | keras.Metric | keras.Variable):
        return None
    if "keras" not in sender.notes:  # For the id of each part, its model and its place there.
        sender.notes["keras"] = {}
        models = [each for each in sender.variables if issubclass(type(each), keras.Layer)]
        for model in sorted(models, key=lambda model: -len(_parts(model))):
            _claim_parts(model, sender)
    if isinstance(value, keras.Layer):
        _claim_parts(value, sender)
    model, position = sender.notes["keras"].get(id(value), (None, 0))
    if model is value:
        return _reduce_configured(model, keras)
    if model is not None:
        return operator.getitem, (Call(_parts, model), position)
    if isinstance(value, keras.Layer):
        options = {"dtype": value.dtype_policy.name, "trainable": value.trainable}
        return _reduce_by_attributes(value, _base_of(value), options)
    if isinstance(value, keras.Metric):
        return _reduce_by_attributes(value, keras.Metric, {"dtype": value.dtype})
    if isinstance(value, keras.Optimizer):
        config = keras.saving.serialize_keras_object(value)
        arguments = config, _definitions([value], keras), list(value._trainable_variables)
        return _optimizer, (*arguments, _values([*value.variables], keras))
    return None


def _claim_parts(model: Any, sender: Sender) -> None:
    owners = sender.notes["keras"]
    if getattr(model, "_jax_state_synced", True) is False:  # `fit` has taken its variables away.
        model.jax_state_sync()
    if id(model) in owners or _is_handwritten(model):
        return
    for position, part in enumerate(_parts(model)):
        if owners.setdefault(id(part), (model, position))[0] is not model:
            sender.warn(model, "it no longer shares layers with another model, but has copies")


def _is_handwritten(layer: Any) -> bool:
    """Such a class, like the usual GAN or VAE, seldom has a configuration that would rebuild it."""
    keras = sys.modules["keras"]
    return type(layer).__module__ == "__main__" and _base_of(layer) in (keras.Layer, keras.Model)


def _base_of(layer: Any) -> type:
    return next(base for base in type(layer).__mro__ if base.__module__ != "__main__")


def _parts(model: Any) -> list[Any]:
    """In an order that follows from the model's configuration."""
    optimizer: Any = getattr(model, "optimizer", None)
    optimizers = [optimizer] if hasattr(optimizer, "variables") else []
    variables = [*model.variables, *(v for each in optimizers for v in each.variables)]
    return [*model._flatten_layers(), *optimizers, *variables]


def _reduce_configured(model: Any, keras: Any) -> Reduction:
    layers, parts = model._flatten_layers(), _parts(model)
    # Vocabularies and the like are only in Keras's own file.
    has_assets = any(hasattr(layer, "save_assets") for layer in layers)
    blueprint = model.__reduce__() if has_assets else keras.saving.serialize_keras_object(model)
    attributes = [
        {k: v for k, v in vars(layer).items() if type(v) in _PLAIN and not k.startswith("_")}
        for layer in layers
    ]
    holders = [*parts, *keras.tree.flatten(_compile_arguments(model) or {})]
    arguments = blueprint, _definitions(holders, keras), _values(parts, keras), attributes
    return _model, arguments, _left_by_fit(model), None, None, _fill_after_fit


def _reduce_by_attributes(value: Any, base: type, options: dict[str, Any]) -> Reduction:
    blank, compiled = base(name="blank"), _compile_arguments(value)
    if compiled:
        blank.compile(optimizer=None)
        compiled["optimizer"] = value.optimizer
    tracked = [part for name in _TRACKED for part in vars(value).get(name, ())]
    tracked = [part for part in tracked if not any(part is each for each in _compiled(value))]
    state = (
        tracked,
        _attributes(value, vars(blank).keys() - {"built"}),
        compiled,
        _left_by_fit(value),
    )
    arguments = type(value), base, {"name": value.name, **options}
    return _bare, arguments, state, None, None, _fill_bare


def _attributes(value: Any, stock: Collection[str]) -> dict[str, Any]:
    held = vars(value) | vars(value).get("_modules", {})  # PyTorch keeps layers there.
    return {
        name: _untracked(part)
        for name, part in held.items()
        if name not in stock and not name.startswith(_MADE_ANEW)
    }


def _compiled(model: Any) -> list[Any]:
    return [
        vars(model).get(name) for name in ("_compile_loss", "_compile_metrics", "_loss_tracker")
    ]


def _left_by_fit(model: Any) -> dict[str, Any]:
    """Unless its loss and metrics are built, the next `fit` would draw numbers to build them."""
    stock = ("_tracker", *_TRACKED)
    built = [part and _attributes(part, stock) for part in _compiled(model)[:2]]
    return {"history": vars(model).get("history"), "built": built}


def _compile_arguments(model: Any) -> dict[str, Any] | None:
    return dict(model._compile_config.config) if getattr(model, "compiled", False) else None


def _untracked(part: Any) -> Any:
    """Keras turns a layer's lists and dictionaries into its own, which know objects by address."""
    if type(part).__module__ != "keras.src.utils.tracking":
        return part
    if isinstance(part, dict):
        return {key: _untracked(item) for key, item in part.items()}
    return (set if isinstance(part, set) else list)(map(_untracked, part))


def _values(parts: list[Any], keras: Any) -> dict[str, Any]:
    """Those of the variables among them, in order."""
    variables = (part for part in parts if isinstance(part, keras.Variable))
    values = {f"{n} {variable.path}": variable.value for n, variable in enumerate(variables)}
    if keras.backend.backend() == "torch":
        return {name: value.detach() for name, value in values.items()}
    if keras.backend.backend() == "jax":
        return values
    return {name: keras.ops.convert_to_numpy(value) for name, value in values.items()}


def _assign(parts: list[Any], values: dict[str, Any]) -> None:
    variables = (part for part in parts if isinstance(part, sys.modules["keras"].Variable))
    for variable, value in zip(variables, values.values(), strict=True):
        variable.assign(value)


def _definitions(holders: list[Any], keras: Any) -> dict[str, Any]:
    """The classes and functions from cells that a configuration of these may name."""
    held = (part for each in holders for part in (each, *getattr(each, "__dict__", {}).values()))
    found = (part if isinstance(part, FunctionType) else type(part) for part in held)
    return {
        keras.saving.get_registered_name(definition): definition
        for definition in found
        if definition.__module__ == "__main__"
    }


def _from_config(config: dict[str, Any], definitions: dict[str, Any]) -> Any:
    saving = importlib.import_module("keras").saving
    with sys.modules["keras.src.saving.serialization_lib"].ObjectSharingScope():
        return saving.deserialize_keras_object(config, definitions, safe_mode=False)


def _model(
    blueprint: Any, definitions: dict[str, Any], values: dict[str, Any], attributes: list[Any]
) -> Any:
    with importlib.import_module("keras").saving.custom_object_scope(definitions):
        is_config = isinstance(blueprint, dict)
        model = _from_config(blueprint, definitions) if is_config else blueprint[0](*blueprint[1])
    _assign(_parts(model), values)
    for layer, plain in zip(model._flatten_layers(), attributes, strict=True):
        vars(layer).update(plain)
    return model


def _optimizer(
    config: dict[str, Any], definitions: dict[str, Any], weights: list[Any], values: dict[str, Any]
) -> Any:
    optimizer = _from_config(config, definitions)
    if weights:
        optimizer.build(weights)
    _assign(optimizer.variables, values)
    return optimizer


def _bare(kind: Any, base: Any, options: dict[str, Any]) -> Any:
    base.__init__(value := kind.__new__(kind), **options)
    return value


def _fill_bare(value: Any, state: tuple[list[Any], dict[str, Any], Any, dict[str, Any]]) -> None:
    tracked, attributes, compiled, left_by_fit = state
    for part in tracked:  # First, since their order is that of the weights.
        is_weight = isinstance(part, sys.modules["keras"].Variable) and hasattr(value, "weights")
        (value._track_variable if is_weight else value._tracker.track)(part)
    for name, part in attributes.items():
        setattr(value, name, part)
    if compiled:
        sys.modules["keras"].Model.compile(value, **compiled)
    _fill_after_fit(value, left_by_fit)


def _fill_after_fit(model: Any, left: dict[str, Any]) -> None:
    if left["history"]:
        model.history = left["history"]
    for part, attributes in zip(_compiled(model), left["built"], strict=False):
        for name, value in (attributes or {}).items():
            setattr(part, name, value)


def _registrations() -> Call | None:
    """Those of `register_keras_serializable`, without which a saved `.keras` file will not load."""
    registry = sys.modules["keras"].saving.get_custom_objects()
    own = {name: each for name, each in list(registry.items()) if is_in_notebook(each)}
    return Call(_register, own) if own else None


def _register(definitions: dict[str, Any]) -> None:
    for registered, definition in definitions.items():
        package, _, name = registered.rpartition(">")
        saving = importlib.import_module("keras").saving
        if package:
            saving.register_keras_serializable(package, name)(definition)
        else:
            saving.get_custom_objects()[name] = definition


def _contents(value: Any) -> Contents | None:
    """Its objects are restored through their variables, which may have to be built first."""
    keras = sys.modules["keras"]
    if isinstance(value, keras.Variable):
        (held,) = _values([value], keras).values()
        part = value.value if keras.backend.backend() == "torch" else held
        return Contents({"": part}, None, lambda: held, value.assign)
    reporters = (getattr(keras.callbacks, name) for name in _REPORTERS)
    if isinstance(value, tuple(reporters)):
        return Contents(is_disposable=True)
    if not isinstance(value, keras.Layer | keras.Optimizer | keras.Metric):
        return None
    if getattr(value, "_jax_state_synced", True) is False:
        value.jax_state_sync()
    is_layer, is_optimizer = isinstance(value, keras.Layer), isinstance(value, keras.Optimizer)
    optimizer = getattr(value, "optimizer", None)
    own = {
        k: v for k, v in vars(value).items() if type(v) in _PLAIN and k[0] != "_" and k != "name"
    }

    def state() -> tuple[object, ...]:
        shape = value.get_build_config() if is_layer else None
        weights = list(value._trainable_variables) if is_optimizer else None
        has_stepped = getattr(optimizer, "built", False)
        return shape, weights, has_stepped, _values(value.variables, keras), own

    def refill(saved: tuple[Any, ...]) -> None:
        shape, weights, has_stepped, values, attributes = saved
        if shape and not value.built:
            value.build_from_config(shape)
        if weights and not value.built:
            value.build(weights)
        if optimizer and has_stepped and not optimizer.built:
            optimizer.build(value.trainable_variables)
        _assign(value.variables, values)
        vars(value).update(attributes)

    layers = tuple(value._flatten_layers(include_self=False, recursive=False)) if is_layer else ()
    parts = {"variables": tuple(value.variables), "optimizer": optimizer, "layers": layers}
    return Contents(
        {**parts, **dict(sorted(own.items())), "class": type(value)}, None, state, refill
    )


def _fit(training: Training, fit: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras's own backup lacks the state of dropout and of callbacks, so all is refilled."""
    keras, call = sys.modules["keras"], inspect.signature(fit).bind(model, *args, **kwargs)
    given = call.arguments
    if isinstance(given.get("callbacks"), keras.callbacks.CallbackList):
        return fit(*call.args, **call.kwargs)
    callbacks = keras.tree.flatten(given.get("callbacks") or [])
    if not any(isinstance(each, keras.callbacks.History) for each in callbacks):
        callbacks.append(keras.callbacks.History())
    history = next(each for each in callbacks if isinstance(each, keras.callbacks.History))
    data = [given.get(name) for name in ("x", "y", "sample_weight", "validation_data")]
    saved = training.begin(
        (type(model).__name__, [(k, v) for k, v in given.items() if type(v) in _PLAIN]),
        model,
        4 * sum(math.prod(weight.shape) for weight in model.weights),
        {"its data": data},
    )
    if saved:
        given["initial_epoch"] = saved.done

    class GoingOn(keras.callbacks.Callback):  # type: ignore[misc,name-defined]
        async_safe = True  # Or Keras would wait for the device after each batch.
        adapter: Any = None
        shown = 0  # How many epochs of the history.

        def on_train_begin(self, logs: object = None) -> None:
            self.adapter = _data_adapter()
            if saved and "shuffles" in saved.notes:
                self.adapter._epoch = int(saved.notes["shuffles"])

        def on_epoch_begin(self, done: int, logs: object = None) -> None:
            self.first_loss = ""
            training.reach(
                done,
                f"the start of epoch {done + 1:,} of {self.params['epochs']:,}",
                lambda: ({"its model": model, "its callbacks": callbacks, "its data": data}, ()),
                notes=lambda: {"shuffles": self.adapter._epoch} if self.adapter else {},
            )
            self.show(done + 1)

        def on_train_end(self, logs: object = None) -> None:
            if history.epoch:
                self.show(history.epoch[-1] + 1)

        def show(self, epoch: int) -> None:
            for place, done in enumerate(history.epoch[self.shown :], self.shown):
                # With `validation_freq`, some lists are shorter, and their epochs are unknown.
                whole = {k: v for k, v in history.history.items() if len(v) >= len(history.epoch)}
                back = len(history.epoch) - place  # A history that is used again keeps its lists.
                training.log("epoch", done + 1, {k: v[-back] for k, v in whole.items()})
            self.shown = len(history.epoch)
            training.show(f"epoch {epoch:,} of {self.params['epochs']:,}")

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            """No callback sees a batch, but its loss tells as much. This runs on any thread."""
            if batch == model.steps_per_execution - 1:
                self.first_loss = f"{float(logs.get('loss', 0)):.5g}"

        def on_train_batch_begin(self, *_: object, **__: object) -> None:
            if self.first_loss:
                training.observe(self.first_loss, with_generators=False)

        on_epoch_end = on_train_batch_begin

    given["callbacks"] = [GoingOn(), *callbacks]
    return fit(*call.args, **call.kwargs)


def _data_adapter() -> Any:
    """That of the running `fit`, if it shuffles by a count that `initial_epoch` leaves at 0."""
    frame = inspect.currentframe()
    while frame and "epoch_iterator" not in frame.f_code.co_varnames:
        frame = frame.f_back
    adapter = frame and getattr(frame.f_locals.get("epoch_iterator"), "data_adapter", None)
    return adapter if hasattr(adapter, "_epoch") else None


def _read_settings(keras: Any) -> dict[str, Any]:
    state = sys.modules["keras.src.backend.common.global_state"]
    policy = state.get_global_attribute("dtype_policy")
    settings = {
        "floatx": (keras.config.floatx(), "float32"),
        "dtype_policy": (policy.name if policy else "float32", "float32"),
    }
    return {name: value for name, (value, default) in settings.items() if value != default}


def _apply_settings(changed: dict[str, Any]) -> None:
    for name, value in changed.items():
        getattr(importlib.import_module("keras").config, f"set_{name}")(value)


LIBRARY = Library(
    reduce=_reduce,
    settings=Options(_read_settings, _apply_settings, are_per_thread=True),
    state=_registrations,
    contents=_contents,
    train=_fit,
    array_types=(("tensorflow", "Variable"),),
)
