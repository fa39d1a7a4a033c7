"""The classifier and segmenter of Fujiwara and Hashimoto (CVPR 2020), on each point's embedded distance field."""

from itertools import pairwise

from torch import Tensor, nn

from poem_models.embedding import ImplicitEmbedding
from poem_models.layers import BatchNorm, Linear, Units, concatenate
from poem_models.networks.base import Head, Network, Spec
from poem_models.networks.neighbourhoods import Thinning
from poem_models.networks.options import Scale, require_counts, require_positive, scaling

ENCODER = (512, 512, 1024, 1024, 1024)
HEAD = (1024, 512, 256, 128)


class PublishedUnits(nn.Module):
    """Real layers in the paper's order: product with bias, ReLU, batch norm, dropout."""

    def __init__(self, *widths: int, dropout: float = 0.0, classes: int | None = None) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        for inputs, outputs in pairwise(widths):
            norm = BatchNorm(outputs)
            norm.eps = 1e-3
            self.layers.extend([Linear(inputs, outputs, bias=True), nn.ReLU(), norm, nn.Dropout(dropout)])
        if classes is not None:
            self.layers.append(Linear(widths[-1], classes, bias=True))
        for layer in self.layers:
            if isinstance(layer, Linear):
                nn.init.xavier_uniform_(layer.weight)

    def forward(self, *parts: Tensor) -> Tensor:
        for layer in self.layers:
            parts = (layer(*parts),)
        return parts[0]


class Implicit(Thinning):
    """Reads (embedding, point) for each point. As published, the segmenter does not read the category."""

    prepares = True

    def __init__(self, spec: Spec, embedding: ImplicitEmbedding, scale: Scale) -> None:
        super().__init__(spec)
        self.embedding = embedding
        classify = spec.task == "classify"
        encoder, head = scale(*ENCODER), scale(*HEAD)
        inputs, joined = embedding.outputs + spec.channels, encoder[-1] * (1 if classify else 2)
        self.encoder: nn.Module
        self.head: nn.Module
        if spec.binary:
            # The components' spreads differ a hundredfold, which slows learning unless they are evened out.
            units = Units(inputs, *encoder, binary=True, real_first=True, pool=classify)
            self.encoder = nn.Sequential(BatchNorm(inputs), units)
            self.head = Head(joined, *head, classes=spec.classes, binary=True)
        else:
            self.encoder = PublishedUnits(inputs, *encoder)
            self.head = PublishedUnits(joined, *head, dropout=0.4 if classify else 0.0, classes=spec.classes)

    def prepare(self, points: Tensor) -> Tensor:
        return self._embed(points, points)

    def forward_prepared(self, features: Tensor, category: Tensor | None = None) -> Tensor:
        return self._logits(self.first_rows(features))

    def forward(self, points: Tensor, category: Tensor | None = None) -> Tensor:
        return self._logits(self._embed(points, self.first_rows(points)))

    def _embed(self, points: Tensor, rows: Tensor) -> Tensor:
        xyz = points if self.spec.channels == 3 else points[..., :3]
        return concatenate([self.embedding(xyz, None if rows is points else rows.shape[1]), rows])

    def _logits(self, features: Tensor) -> Tensor:
        x = self.encoder(features)
        if self.spec.task == "segment":
            return self.head(x.amax(1)[:, None], x)
        return self.head(x if self.spec.binary else x.amax(1))


def implicit(
    spec: Spec,
    radius: float = 0.3,
    samples: int = 512,
    hidden: int = 256,
    components: int | None = None,
    width: int = 64,
) -> Network:
    """By default the 1-bit form keeps 32 components of the embedding, since its first layer stays real."""
    require_counts(samples=samples, hidden=hidden)
    if components is not None:
        require_counts(components=components)
    elif spec.binary:
        components = min(32, samples, hidden)
    require_positive(radius=radius)
    return Implicit(spec, ImplicitEmbedding(radius, samples, hidden, components), scaling(width))
