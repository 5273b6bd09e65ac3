"""Counts of a bf16 step on the simulated GPU: `make gpu-counts`. They are no evidence of speed."""

import gpu_counting
from gpu_cases import PAGEABLE, PINNED, both
from gpus import on_gpus
from twin import adamw, sgd

OFFLOADS = {
    "weights and state": both(PINNED),
    "weights and state, not pinned": both(PAGEABLE),
    "state": {"offload_optimizer": PINNED},
}


def main() -> None:
    for name, optimizer, triton in (("AdamW", adamw, True), ("SGD", sgd, True), ("AdamW, no Triton", adamw, False)):
        for depth in (4, 32):
            ((traffic, launches),) = on_gpus(1, gpu_counting.update, depth, optimizer, interpret_triton=triton)
            print(f"update, {name}, {depth} tensors: {traffic:.1f} device bytes an element, {launches} launches")
    for stage, name in ((1, None), (3, None), (3, "weights and state")):
        own, elsewhere = on_gpus(2, gpu_counting.on_compute_stream, stage, OFFLOADS.get(name))[0]
        print(f"stage {stage}, offload of {name}: {own} bytes travel on the compute stream, {elsewhere} on others")
    for name, zero in OFFLOADS.items():
        figures = on_gpus(2, gpu_counting.offload, zero)[0]
        print(f"offload of {name}, bytes a parameter:", ", ".join(f"{size:.2f} {key}" for key, size in figures.items()))
    print(
        "{} of {} layers run while new weights arrive".format(
            *on_gpus(2, gpu_counting.layers_that_overlap_publishing)[0]
        )
    )


if __name__ == "__main__":
    main()
