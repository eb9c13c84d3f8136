"""A shipped override, made to plan for a GPU that is not here."""

from harness.grouped_gemm import HOPPER, override_of
from harness.overrides import flat_copy, shipped_folder

# The host back end refuses a plan that has tensor maps.
MAPS_TO_POINTERS = """
    for (struct ovd_launch *l = plan->launches; l < plan->launches + plan->launch_count; l++) {
        for (struct ovd_slot *slot = l->slots; slot < l->slots + l->slot_count; slot++) {
            if (slot->kind == OVD_SLOT_TENSOR_MAP)
                *slot = (struct ovd_slot){OVD_SLOT_TENSOR, l->tensor_maps[slot->value].operand};
        }
        l->tensor_map_count = 0;
    }
"""


def retargeted(name, parent, backend, target, copy="copy"):
    """The folder of a copy whose planner is told of `target`, the fields of an ovd_target."""
    op = name.partition(".")[0]
    folder = flat_copy(shipped_folder(name), parent / copy)
    (folder / "elsewhere.c").write_text(f"""
#define ovd_make_plan make_shipped_plan
#include "planner.c"
#undef ovd_make_plan

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{{
    make_shipped_plan(problem, &(struct ovd_target){{{target}}}, plan);
{MAPS_TO_POINTERS if backend == "host" else ""}}}
""")
    source = "kernel.cu" if backend == "cuda" else "elsewhere.c"
    (folder / "override.yaml").write_text(
        f"{{version: 1, name: {copy}, op: {op}, backend: {backend}, source: {source}, "
        "planner: elsewhere.c}"
    )
    return folder


def hopper_on_few(kernel, parent):
    """A daemon's options for the `kernel` hopper_on_N, which plans for N multiprocessors."""
    target = f"90, {kernel.removeprefix('hopper_on_')}, 227 << 10"
    folder = retargeted(HOPPER, parent, "cuda", target, override_of(kernel))
    return {"args": ["--overrides", folder], "allow_slower": True}
