import logging
import shutil
from pathlib import Path

import safetensors.torch
import torch

runs = Path("runs")
runs.mkdir(exist_ok=True)
logging.basicConfig(filename=runs / "train.log", level=logging.INFO)
data = torch.utils.data.TensorDataset(torch.randn(400, 8), torch.randint(0, 2, (400,)))
loader = torch.utils.data.DataLoader(data, 16, shuffle=True, num_workers=2)
model = torch.nn.Linear(8, 2).to("cuda" if torch.cuda.is_available() else "cpu")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with open("metrics.csv", "w") as metrics:
    for epoch in range(20):
        for batch in loader:
            x, y = (each.to(model.weight.device) for each in batch)
            optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(model(x), y)).backward()
            optimizer.step()
        logging.info("epoch %d", epoch)
        print(epoch, loss.item(), sep=",", file=metrics)
        for older in runs.glob("*.pt"):
            older.unlink()
        torch.save(model.state_dict(), runs / f"{epoch}.pt")
        shutil.copyfile(runs / f"{epoch}.pt", "model.pt")
        safetensors.torch.save_file(model.state_dict(), "model.safetensors")
