"""Trainers that safetrain cannot protect. Each prints the sum of its weights at the end."""

import lightning
import torch
import transformers


class Net(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": super().forward(x).square().mean()}


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net(4, 1)

    def training_step(self, batch, _):
        return self.net(batch, None)["loss"]

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=2)


class StepsInBackward(torch.optim.SGD):
    fused_backward = None


def show(model):
    print("weights", sum(weight.sum() for weight in model.parameters()).item())


torch.manual_seed(0)
rows = torch.randn(16, 4)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
module = Lit()
lightning.Trainer(max_epochs=1, **quiet).fit(module, torch.utils.data.DataLoader(rows, batch_size=8))
show(module)

model = Net(4, 1)
arguments = transformers.TrainingArguments("out", max_steps=2, report_to=[], disable_tqdm=True, use_cpu=True, bf16=True)
examples = [{"x": row, "labels": 0} for row in rows]
optimizers = StepsInBackward(model.parameters(), 0.1), None
transformers.Trainer(model, arguments, train_dataset=examples, optimizers=optimizers).train()
show(model)
