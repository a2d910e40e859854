"""Reads a notebook for a job, and sets its parameters. All of it happens before any renting."""

import ast
import json
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.manager.jobs.cell_languages import Language, language_at
from colab_persist_ext.manager.settings import suggest
from colab_persist_ext.protocol.records import NotebookPlan

_MAX_FILE_BYTES = 256 << 20
_MAX_SENT_BYTES = 16 << 20
_FORM_FIELD = re.compile(
    r"""^(?P<start>[ \t]*(?P<name>\w+)[ \t]*(?::[^=\n]+)?=[ \t]*)(?P<value>.+?)"""
    r"""(?P<form>[ \t]*\#[ \t]?@param\b(?P<options>.*))$""",
    re.MULTILINE,
)
# A notebook that already uses this package runs as it would with every cell remote.
_OUR_LINES = re.compile(
    r"(?m)^(?:%%?colab_\w|%\w+_ext\s+colab_persist_ext|%config\s+SessionManager).*"
)
_HARMLESS = re.compile(r"[\w.,:/=+@ -]*")  # Text that is no code in any language.
_LOCAL_CELL = re.compile(r"\A(?:\s*#.*\n)*\s*%%local\b")


class NotebookJob:
    """`output` is where the executed copy goes. With none, that is beside the notebook."""

    def __init__(self, path: Path, parameters: Mapping[str, object], output: Path | None) -> None:
        if output and (output.is_dir() or not os.access(output.parent, os.W_OK)):
            raise InvalidRequestError(
                f"Cannot write {output}. Name a file in a folder that exists."
            )
        self.path, self.output = path, output
        self.arguments = tuple(f"{name}={value}" for name, value in parameters.items())
        notebook = _read(path)
        _set_parameters(notebook.cells, parameters, path.name)
        sources = [cell.source if _is_run(cell) else "" for cell in notebook.cells]
        self.may_fail = tuple(
            n for n, cell in enumerate(notebook.cells) if _has_tag(cell, "raises-exception")
        )
        self.local_cells = sum(bool(_LOCAL_CELL.match(source)) for source in sources)
        codes = (
            "" if _LOCAL_CELL.match(source) else _without_our_lines(source) for source in sources
        )
        self.plan = NotebookPlan(
            f"{path.stem[:48]}-executed.ipynb",
            notebook,
            tuple(code if code.strip() else "" for code in codes),
        )
        if len(json.dumps(notebook)) > _MAX_SENT_BYTES:
            raise InvalidRequestError(
                f"{path.name} has over 16 MiB of cells. Move its data to files."
            )


def _has_tag(cell: Any, tag: str) -> bool:
    return tag in cell.metadata.get("tags", ())


def _is_run(cell: Any) -> bool:
    return cell.cell_type == "code" and not _has_tag(cell, "skip-execution")


def _without_our_lines(source: str) -> str:
    """One that lies inside a string, or in a cell of another language, is the user's text."""

    def blank(line: re.Match[str]) -> str:
        return "" if language_at(source, line.start()) == Language.PYTHON else line[0]

    return _OUR_LINES.sub(blank, source)


def _read(path: Path) -> Any:
    """A clean copy without outputs. Notebooks from Colab often break nbformat's schema."""
    import nbformat
    from nbformat import v4

    makers: dict[str, Any] = {
        "code": v4.new_code_cell,
        "markdown": v4.new_markdown_cell,
        "raw": v4.new_raw_cell,
    }
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InvalidRequestError(f"{path.name} is over 256 MiB. Clear its outputs.")
        stored = nbformat.convert(
            nbformat.reader.reads(json.dumps(json.loads(path.read_bytes()))), 4
        )
        language = stored.metadata.get("kernelspec", {}).get("language", "python")
        notebook = v4.new_notebook(
            metadata={k: v for k, v in stored.metadata.items() if k != "widgets"}
        )
        for cell in stored.cells:
            kept = {key: cell[key] for key in ("metadata", "attachments") if cell.get(key)}
            notebook.cells.append(makers[cell.cell_type](cell.source, **nbformat.from_dict(kept)))
    except InvalidRequestError:
        raise
    except OSError as error:
        raise InvalidRequestError(
            f"Cannot read {path}: {error.strerror}. Check the path."
        ) from None
    except Exception as error:  # nbformat raises errors of many kinds.
        cause = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        raise InvalidRequestError(
            f"{path.name} is not a valid notebook ({cause}). Open it in Jupyter, and save it again."
        ) from None
    if str(language).lower() != "python":
        raise InvalidRequestError(f"{path.name} is a notebook in {language}. Only Python ones run.")
    return notebook


def _set_parameters(cells: list[Any], given: Mapping[str, object], title: str) -> None:
    from nbformat.v4 import new_code_cell

    code = [cell for cell in cells if cell.cell_type == "code"]
    tagged = next((cell for cell in code if _has_tag(cell, "parameters")), None)
    defaults = _assigned_in(tagged.source) if tagged and given else {}
    fields = {field["name"] for cell in code for field in _FORM_FIELD.finditer(cell.source)}
    if unknown := sorted(given.keys() - defaults.keys() - fields):
        known = defaults.keys() | fields
        hint = suggest(unknown[0], known) if known else "Tag a cell `parameters`, or use #@param."
        raise InvalidRequestError(f"{title} has no parameter {unknown[0]!r}. {hint}")

    def fill(field: re.Match[str]) -> str:
        if (name := field["name"]) not in given:
            return field[0]
        value = _literal(name, given[name], field["value"])
        _check_choice(name, value, field["options"])
        text = _spelled(name, value, given[name], language_at(field.string, field.start()))
        return f"{field['start']}{text} {field['form'].lstrip()}"

    for cell in code:
        cell.source = _FORM_FIELD.sub(fill, cell.source)
    if lines := [f"{n} = {_literal(n, given[n], defaults[n])!r}" for n in given if n in defaults]:
        # Ours go after any that papermill has injected, or those would win.
        marked = (
            n
            for n, cell in enumerate(cells)
            if cell is tagged or _has_tag(cell, "injected-parameters")
        )
        injected = new_code_cell("\n".join(lines), metadata={"tags": ["injected-parameters"]})
        cells.insert(max(marked) + 1, injected)


def _assigned_in(source: str) -> dict[str, str]:
    """The source text of the value that the code assigns to each name."""
    from IPython.core.inputtransformer2 import TransformerManager

    try:
        statements = ast.parse(TransformerManager().transform_cell(source)).body
    except SyntaxError as error:
        raise InvalidRequestError(
            f"The parameters cell is not Python ({error}). Correct it."
        ) from None
    found: dict[str, str] = {}
    for node in statements:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                value = (
                    ast.unparse(node.value) if node.value and isinstance(target, ast.Name) else ""
                )
                found |= {name.id: value for name in ast.walk(target) if isinstance(name, ast.Name)}
    return found


def _literal(name: str, value: object, default_text: str) -> object:
    """Text is read as the kind of value that the default is. It never becomes code."""
    default = _parsed(default_text)
    if not isinstance(value, str):
        if _parsed(repr(value)) != [value]:
            raise InvalidRequestError(
                f"Parameter {name} must be a number, text, or a list of them."
            )
        return value
    if default and isinstance(default[0], str):
        return value
    typed = _parsed({"true": "True", "false": "False"}.get(value.strip().lower(), value.strip()))
    if default and default[0] is not None:
        kind = int | float if isinstance(default[0], int | float) else object
        if not (typed and (typed[0] is None or isinstance(typed[0], kind))):
            raise InvalidRequestError(
                f"Parameter {name} takes a value such as {default_text}, not {value!r}."
            )
    return typed[0] if typed else value


def _spelled(name: str, value: object, given: object, language: Language) -> str:
    """The value as a literal of the language that its line is in."""
    if language == Language.SHELL:
        return shlex.quote(str(given))
    if language == Language.OTHER and not _HARMLESS.fullmatch(str(value)):
        raise InvalidRequestError(
            f"Parameter {name} is set on a line where {value!r} cannot be quoted safely. Use only "
            "letters, digits and .,:/=+@-, or set it in a statement of Python."
        )
    return repr(value)


def _check_choice(name: str, value: object, options: str) -> None:
    listed = re.match(r"\s*(\[.*\])", options)
    choices = _parsed(listed[1]) if listed and "allow-input" not in options else []
    if choices and str(value) not in map(str, choices[0]):
        raise InvalidRequestError(f"Parameter {name} is one of {choices[0]}, not {value!r}.")


def _parsed(text: str) -> list[Any]:
    """The literal's value in a list, or an empty list if it is none."""
    with logged(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return [ast.literal_eval(text)]
    return []
