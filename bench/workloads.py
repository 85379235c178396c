"""The training runs that are compared. Each field of a workload is a flag of `lockstep train`."""

from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Workload:
    model: str
    tokens: str
    embed: int
    hidden: int
    layers: int
    batch_size: int
    seq_len: int
    optimizer: str = "adamw"
    lr: float = 2e-3
    clip: float = 1.0
    heads: int = 4

    def flags(self) -> list[str]:
        settings = asdict(self) | {"weight_decay": 0, "order": "sequential", "eval_every": 0, "seed": 1}
        return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]

    def matrix_flops(self, vocabulary: int) -> float:
        """Of the textbook algorithm: each weight costs a multiply-add forward and two backward, per token."""
        if self.model == "gpt":
            causal_attention = self.embed * self.seq_len
            block = 4 * self.embed**2 + 2 * self.embed * self.hidden + causal_attention
            weights = self.layers * block + self.embed * vocabulary
        else:
            rows = self.hidden * (4 if self.model == "lstm" else 3)
            inputs = [self.embed] + [self.hidden] * (self.layers - 1)
            weights = sum(rows * (width + self.hidden) for width in inputs) + self.hidden * vocabulary
        return 6.0 * weights * self.batch_size * self.seq_len


MAIN = {
    "char-lstm": Workload("lstm", "char", 128, 256, 2, 64, 64),
    "char-gru": Workload("gru", "char", 128, 256, 2, 64, 64),
    "word-lstm": Workload("lstm", "word", 200, 200, 2, 20, 35, optimizer="sgd", lr=20, clip=0.25),
    "gpt": Workload("gpt", "char", 128, 512, 4, 12, 64, lr=1e-3),
}
# Shapes that no kernel was tuned on.
ODD = {
    "odd-lstm": Workload("lstm", "char", 77, 301, 3, 26, 45),
    "long-gru": Workload("gru", "char", 50, 131, 1, 14, 700),
    "odd-gpt": Workload("gpt", "char", 90, 333, 2, 6, 301, lr=1e-3, heads=3),
}
# Too slow for a few CPU cores.
LARGE = {
    "lstm-2x1500": Workload("lstm", "word", 1500, 1500, 2, 20, 35, optimizer="sgd", lr=20, clip=0.25),
    "gpt2-small": Workload("gpt", "word", 768, 3072, 12, 8, 1024, lr=3e-4, heads=12),
}
ALL = MAIN | ODD | LARGE
