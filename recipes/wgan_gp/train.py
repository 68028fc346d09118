"""Training: two networks, two optimizers and a gradient penalty, with nothing scaled by hand."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from safetrain import ops
from safetrain.optim import GuardedAdam

from ..common import checks
from ..common.card import ModelCard
from ..common.frechet import frechet_distance
from ..common.judge import Judge
from ..common.pictures import sample_grid
from ..common.subsets import Spread
from ..common.training import RecipeTrainer
from ..data import Loader, Source
from .model import Critic, Generator

# With momentum the two networks circle each other instead of settling.
BETAS = (0.0, 0.9)


class GanTrainer(RecipeTrainer):
    """A step updates the critic, and every `n_critic`-th step the generator too."""

    def __init__(
        self,
        generator: Generator,
        critic: Critic,
        optimizers: dict[str, torch.optim.Optimizer],
        *,
        n_critic: int,
        penalty_weight: float,
        judge: Judge,
        eval_samples: int,
        **options: Any,
    ) -> None:
        super().__init__({"critic": critic, "generator": generator}, optimizers, **options)
        self.generator = generator
        self.critic = critic
        self.n_critic = n_critic
        self.penalty_weight = penalty_weight
        self.judge = judge
        self.eval_samples = eval_samples

    def training_step(self, batch: Any) -> None:
        reals = [real for real, _ in getattr(batch, "parts", [batch])]  # There are several with `accumulate`.
        self.update("critic", self.critic_loss, *reals)
        if self.step % self.n_critic == 0:
            self.update("generator", self.generator_loss, *reals)

    def critic_loss(self, critic: nn.Module, real: Tensor) -> dict[str, Tensor]:
        with torch.no_grad():
            fake = self.generator(self.noise_for(real)).to(real.dtype)
        real_scores, fake_scores = critic(torch.cat([real, fake])).float().chunk(2)
        distance = real_scores.mean() - fake_scores.mean()
        penalty = ops.gradient_penalty(critic, real, fake)
        return {"loss": self.penalty_weight * penalty - distance, "wasserstein": distance, "penalty": penalty}

    def generator_loss(self, generator: nn.Module, real: Tensor) -> Tensor:
        scores: Tensor = self.critic(generator(self.noise_for(real)))
        return -scores.float().mean()

    def noise_for(self, real: Tensor) -> Tensor:
        return torch.randn(len(real), self.generator.latent, device=real.device)

    def evaluate(self, loader: Iterable[Any]) -> dict[str, float]:
        # The same noise every time, so that the pictures show the same samples getting better.
        fake = self.generator.sample(self.eval_samples, seed=0, batch_size=256, infer=self.guarded_inference())
        self.publish(sample_grid(fake))
        metrics = {"frechet_distance": frechet_distance(fake, self.all_images(loader))}
        if self.judge.has_classes:
            metrics["classes_present"] = self.judge.classes_present(fake)
        return metrics


class CorruptedGanTrainer(GanTrainer):
    """The hazard: at `corrupt_at`, one of the second moments in the critic's Adam turns negative."""

    def __init__(self, *args: Any, adam: GuardedAdam, corrupt_at: int, **options: Any) -> None:
        super().__init__(*args, **options)
        self.adam = adam
        self.corrupt_at = corrupt_at

    def training_step(self, batch: Any) -> None:
        if self.step == self.corrupt_at:
            state = self.adam.state[next(self.critic.parameters())]
            state["exp_avg_sq"][0, 0, 0, 0] = -1.0
        super().training_step(batch)


def build(
    *,
    trainer_options: dict[str, Any],
    data: Source,
    hazard: bool,
    seed: int,
    max_steps: int | None,
    size: int | None,
    channels: int | None,
    latent: int,
    generator_width: int,
    critic_width: int,
    hidden: int,
    batch_size: int,
    generator_lr: float,
    critic_lr: float,
    n_critic: int,
    penalty_weight: float,
    ema_decay: float,
    eval_samples: int,
    workers: int,
) -> tuple[GanTrainer, Loader, Loader]:
    """The trainer and its loaders. conf/recipe/wgan_gp.yaml explains the options."""
    checks.positive(latent=latent, generator_width=generator_width, critic_width=critic_width, hidden=hidden)
    checks.positive(generator_lr=generator_lr, critic_lr=critic_lr, n_critic=n_critic, eval_samples=eval_samples)
    checks.not_negative(penalty_weight=penalty_weight)
    checks.fraction(ema_decay=ema_decay)

    splits = data.images(size, channels, labelled=False)
    train = Loader(splits.train, batch_size, shuffle=True, seed=seed, workers=workers, drop_last=True)
    val = Loader(Spread(splits.val, eval_samples), batch_size, shuffle=False, workers=workers)

    shape = {"size": splits.size, "channels": splits.channels, "hidden": hidden}
    architecture = {**shape, "width": generator_width, "latent": latent}
    generator = Generator(**architecture)
    critic = Critic(**shape, width=critic_width)
    critic_adam = GuardedAdam(critic.parameters(), lr=critic_lr, betas=BETAS)
    generator_adam = GuardedAdam(generator.parameters(), lr=generator_lr, betas=BETAS)

    kind = (
        partial(CorruptedGanTrainer, adam=critic_adam, corrupt_at=max(1, (max_steps or 0) // 2))
        if hazard
        else GanTrainer
    )
    options: dict[str, Any] = {"best": "min:frechet_distance"} | trainer_options
    trainer = kind(
        generator,
        critic,
        {"critic": critic_adam, "generator": generator_adam},
        n_critic=n_critic,
        penalty_weight=penalty_weight,
        judge=Judge(splits.train),
        eval_samples=eval_samples,
        card=ModelCard(splits.classes, splits.size, splits.channels, architecture),
        ema_decay={"generator": ema_decay} if ema_decay else None,
        **options,
    )
    return trainer, train, val
