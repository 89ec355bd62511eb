"""anomalib's PatchCore, on the good-only cases of inspection.py.

pip install anomalib    # in an environment of its own
python benchmarks/patchcore.py DATA

It has its defaults, but keeps at most 2,500 patches: choosing the usual tenth of the solar cells'
takes a core over an hour. With glibc, MALLOC_MMAP_THRESHOLD_=65536 keeps that within memory.
"""

import argparse
import tempfile
import time
from pathlib import Path

from inspection_sets import GOOD, Split, unpacked


def measured(split: Split, good: str) -> str:
    import torch
    from anomalib.models import Patchcore
    from PIL import Image
    from sklearn.metrics import roc_auc_score
    from torchvision.transforms.functional import to_tensor

    def passed(paths: list[Path]) -> list:
        batches = (paths[start : start + 8] for start in range(0, len(paths), 8))
        prepare = patchcore.pre_processor.transform
        with torch.no_grad():
            return [
                model(
                    torch.stack([prepare(to_tensor(Image.open(p).convert("RGB"))) for p in batch])
                )
                for batch in batches
            ]

    torch.manual_seed(0)
    started, patchcore = time.monotonic(), Patchcore()
    model = patchcore.model.train()
    passed([row.path for row in split.train if row.label == good])
    share = min(patchcore.coreset_sampling_ratio, 2500 / sum(map(len, model.embedding_store)))
    model.subsample_embedding(sampling_ratio=share)
    learned, model = time.monotonic(), model.eval()
    scores = torch.cat([found.pred_score for found in passed([row.path for row in split.test])])
    each, size = (time.monotonic() - learned) / len(split.test), model.memory_bank.nbytes / 1e6
    auroc = 100 * roc_auc_score([row.label != good for row in split.test], scores)
    return f"{auroc:.1f} | {learned - started:.0f} s / {1000 * each:.0f} ms / {size:.1f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    print("| Set | AUROC | Lesson / an answer / size |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as work:
        for name, good in GOOD.items():
            split = unpacked(data, name, Path(work), validation=False)
            print(f"| `{name}` | {measured(split, good)} |", flush=True)


if __name__ == "__main__":
    main()
