"""The local plugin: each query attends to the four features around it."""

from torch import Tensor, nn

from aris_deploy.models.families.local.config import LocalConfig
from aris_deploy.models.layers import FeedForward, Linear
from aris_kernels import Operations, Positions
from aris_kernels.local_attention.reference import AXIS_ENCODING_WIDTH, OffsetWeights
from aris_kernels.local_decoder.reference import DecoderWeights


class LocalPlugin(nn.Module):
    """Initialized to bilinear interpolation. Maps zero features to zero."""

    def __init__(self, config: LocalConfig, channels: int) -> None:
        super().__init__()
        self.to_keys = Linear(channels, channels, bias=False)
        self.to_values = Linear(channels, channels, bias=False)
        self.offset_hidden = nn.Linear(2 * AXIS_ENCODING_WIDTH, config.offset_width)
        self.offset_logits = nn.Linear(config.offset_width, config.heads, bias=False)
        self.offset_gains = nn.Linear(config.offset_width, channels)
        self.feed_forward = FeedForward(channels, config.feed_forward, "relu", bias=False)
        nn.init.zeros_(self.to_values.weight)
        nn.init.zeros_(self.feed_forward.contract.weight)

    def forward(
        self, features: Tensor, rows: Positions, columns: Positions, ops: Operations
    ) -> Tensor:
        weights = self.get_offset_weights()
        features = features.contiguous()
        keys, values = self.to_keys(features, ops), self.to_values(features, ops)
        queries = ops.local_attention(features, keys, values, rows, columns, weights)
        return self.feed_forward(queries, ops, residual=queries)

    def get_offset_weights(self) -> OffsetWeights:
        return OffsetWeights(
            self.offset_hidden.weight,
            self.offset_hidden.bias,
            self.offset_logits.weight,
            self.offset_gains.weight,
            self.offset_gains.bias,
        )

    def get_decoder_weights(self) -> DecoderWeights:
        layers = self.to_keys, self.to_values, self.feed_forward.expand, self.feed_forward.contract
        return DecoderWeights(*(layer.weight for layer in layers))
