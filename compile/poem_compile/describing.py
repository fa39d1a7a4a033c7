"""What a graph's numbers mean: the description that came with it, and what the user adds to that."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from poem_compile.frontend import Imported
from poem_compile.ir.graph import POINTS, channels_of, rows_of
from poem_kernels.pipeline import Plan
from poem_runtime.errors import PoemError
from poem_runtime.format.description import Preprocessing, Scene
from poem_runtime.format.manifest import effective


def described(
    imported: Imported, labels: Sequence[str] | None, preprocessing: dict[str, Any], scene: Scene | None = None
) -> Imported:
    """The graph with those class names and those fields of its preprocessing. None leaves one as it is."""
    known = [field.name for field in fields(Preprocessing)]
    if strangers := preprocessing.keys() - set(known):
        raise PoemError(f"compile has no keyword {min(strangers)!r}; those of preprocessing are {', '.join(known)}")
    changes = {name: value for name, value in preprocessing.items() if value is not None}
    if labels is None and scene is None and not changes:
        return imported
    plan = pipeline_plan(imported)
    if plan is None:
        raise PoemError("the graph takes fewer than three numbers a point, so it cannot label a scan")
    if (fixed := imported.input_layout.points) and changes.get("points", fixed) != fixed:
        raise PoemError(f"the graph fixes its point count at {fixed:,}, not {changes['points']:,}")
    if "channels" in changes:
        changes["channels"] = (
            (changes["channels"],) if isinstance(changes["channels"], str) else tuple(changes["channels"])
        )
        changes.setdefault("scales", [plan.steps.scale(channel) or 1 for channel in changes["channels"]])
    if "scales" in changes:
        changes["scales"] = tuple(map(float, changes["scales"]))
    description = replace(plan.description, preprocessing=replace(plan.steps, **changes))
    if labels is not None:
        description = replace(description, labels=_checked_labels(labels, imported.classes or max(plan.outputs, 2)))
    if scene is not None:
        description = replace(description, labels=description.labels or tuple(map(str, scene.codes)), scene=scene)
    return replace(imported, description=description)


def pipeline_plan(imported: Imported) -> Plan | None:
    """None for a graph that takes no x, y and z."""
    output, width = imported.graph.outputs[0], channels_of(imported.graph.inputs[0])
    if width < 3:
        return None
    rows = rows_of(output)[0]
    description = effective(imported.description, imported.input_layout, rows == POINTS)
    steps, outputs = description.preprocessing, channels_of(output) * (1 if rows == POINTS else int(rows))
    if steps.channels and steps.width != width:
        named = ", ".join(steps.channels)
        raise PoemError(f"x, y, z and {named} are {steps.width} numbers a point, but the graph takes {width}")
    if imported.answer == "scores" and description.part_offsets and description.part_offsets[-1] > outputs:
        raise PoemError(f"the description has {description.part_offsets[-1]} parts, but the graph {outputs} outputs")
    if scene := description.scene:
        if rows != POINTS or (imported.classes or max(outputs, 2)) != len(scene.codes):
            raise PoemError(f"a scene of {len(scene.codes)} classes needs a score for each of them at each point")
        if imported.input_layout.points and scene.frame != "blocks":
            raise PoemError("the graph fixes its point count, so it can cover a scene only in blocks")
    return Plan(description, width, outputs, rows == POINTS, imported.answer)


def _checked_labels(labels: Sequence[str], classes: int) -> tuple[str, ...]:
    if isinstance(labels, str):
        raise PoemError("labels must be a list of names, not one string")
    if len(labels) != classes:
        raise PoemError(f"the graph tells {classes} classes apart, but {len(labels)} names were given")
    return tuple(map(str, labels))
