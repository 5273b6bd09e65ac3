"""Marks that let DeepSpeed's ranks take different paths through a module. Ours may do so through any.

So the marks are kept for scripts to read, and the engine never looks at them.
"""

from collections.abc import Callable, Sequence

from torch import nn

_MARK, _PARAMETER_MARK = "_z3_leaf", "ds_z3_leaf_module"


def z3_leaf_module(model: nn.Module) -> bool:
    return bool(vars(model).get(_MARK))


def z3_leaf_parameter(model: nn.Parameter) -> bool:
    return bool(vars(model).get(_PARAMETER_MARK))


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return list(filter(z3_leaf_module, model.modules()))


def set_z3_leaf_module(model: nn.Module, flag: bool) -> None:
    vars(model)[_MARK] = flag
    for tensor in model.parameters():
        vars(tensor)[_PARAMETER_MARK] = flag


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Returns the modules that match."""
    return _mark_classes(model, leaf_module_classes, True, raise_if_not_found)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _mark_classes(model, leaf_module_classes, False, raise_if_not_found)


def set_z3_leaf_modules_by_name(
    model: nn.Module, module_names: Sequence[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    """Returns the modules that match, and the names that match none."""
    return _mark_names(model, module_names, str.__eq__, flag, raise_if_not_found)


def set_z3_leaf_modules_by_suffix(
    model: nn.Module, module_name_suffixes: Sequence[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    return _mark_names(model, module_name_suffixes, str.endswith, flag, raise_if_not_found)


def _mark_classes(model: nn.Module, kinds: Sequence[type | str], flag: bool, must_find: bool) -> list[nn.Module]:
    def matches(module: nn.Module, kind: type | str) -> bool:
        names = {
            name for base in type(module).__mro__ for name in (base.__name__, f"{base.__module__}.{base.__name__}")
        }
        return kind in names if isinstance(kind, str) else isinstance(module, kind)

    found = [module for module in model.modules() if any(matches(module, kind) for kind in kinds)]
    if must_find and not found:
        raise ValueError(f"the model has no module of the classes {list(kinds)}")
    for module in found:
        set_z3_leaf_module(module, flag)
    return found


def _mark_names(
    model: nn.Module, wanted: Sequence[str], matches: Callable[[str, str], bool], flag: bool, must_find: bool
) -> tuple[list[nn.Module], list[str]]:
    found = {word: [module for name, module in model.named_modules() if matches(name, word)] for word in wanted}
    missing = [word for word, modules in found.items() if not modules]
    if must_find and missing:
        raise ValueError(f"the model has no module that matches {missing}")
    modules = list(dict.fromkeys(module for each in found.values() for module in each))
    for module in modules:
        set_z3_leaf_module(module, flag)
    return modules, missing
