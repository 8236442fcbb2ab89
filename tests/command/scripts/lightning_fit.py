import sys

import lightning
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset


class Data(lightning.LightningDataModule):
    def __init__(self, overlap):
        super().__init__()
        self.overlap = overlap

    def setup(self, stage):
        seeded = torch.Generator().manual_seed(0)
        self.all = TensorDataset(torch.randn(400, 8, generator=seeded), torch.arange(400) % 2)

    def train_dataloader(self):
        return DataLoader(Subset(self.all, range(320 + self.overlap)), 16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Subset(self.all, range(320, 400)), 16)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 2)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def validation_step(self, batch):
        self.training_step(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


if __name__ == "__main__":
    trainer = lightning.Trainer(max_epochs=5, logger=False, accelerator="cpu")
    trainer.fit(Model(), datamodule=Data(0 if "--fixed" in sys.argv else 10))
    trainer.save_checkpoint("model.pt")
