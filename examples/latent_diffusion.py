"""Train a diffusion model on the latents of a frozen fp16 autoencoder, and export its averaged weights.

pip install diffusers
python examples/latent_diffusion.py [RUN_FOLDER]
"""

import sys

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DModel
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader

import safetrain

NOISE = DDPMScheduler()


class LatentDiffusion(safetrain.Trainer):
    def compute_loss(self, unet, images):
        with torch.no_grad():
            vae = self.models["vae"]
            latents = vae.encode(images.half()).latent_dist.sample().float() * vae.config.scaling_factor
        noise = torch.randn_like(latents)
        times = torch.randint(NOISE.config.num_train_timesteps, (len(latents),), device=latents.device)
        return F.mse_loss(unet(NOISE.add_noise(latents, noise, times), times).sample, noise)

    def validation_step(self, models, images):
        return {"loss": self.compute_loss(models["unet"], images)}

    def export_model(self, folder):
        self.models["unet"].save_pretrained(folder / "unet")


def autoencoder():
    """A small untrained stand-in for `AutoencoderKL.from_pretrained(NAME)`, so that nothing is downloaded."""
    torch.manual_seed(0)  # A resume checks that the frozen weights are the same.
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return AutoencoderKL(1, 1, block_out_channels=(8, 8), norm_num_groups=4, **blocks)


def main(folder="runs/latent_diffusion", steps=200):
    vae = autoencoder().half().requires_grad_(False).eval()
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    unet = UNet2DModel(4, 4, 4, block_out_channels=(16, 16), layers_per_block=1, norm_num_groups=4, **blocks)
    images = torch.tensor(load_digits().images, dtype=torch.float32)[:, None] / 8 - 1
    trainer = LatentDiffusion(
        {"unet": unet, "vae": vae},
        {"unet": torch.optim.AdamW(unet.parameters(), lr=3e-3)},  # A model with no optimizer is only run.
        precision="fp16",
        output_dir=folder,
        max_steps=steps,
        max_grad_norm=1.0,
        ema_decay=0.99,
        save_frozen=False,
        seed=0,
    )
    summary = trainer.fit(DataLoader(images[64:], 16, shuffle=True), DataLoader(images[:64], 64), resume=True)
    print(f"validation loss {summary['metrics']['loss']:.3f}; the model is in {folder}/unet")
    return trainer, summary


if __name__ == "__main__":
    main(*sys.argv[1:])
