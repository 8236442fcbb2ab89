"""A check creates no run and pushes no model. Each script does under plain Python."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = {
    "wandb": """
import wandb
run = wandb.init(project="p", mode="online", settings=wandb.Settings(init_timeout=5))
run.log({"loss": 1}); run.log_model("model.pt"); run.finish()
""",
    "mlflow": """
import mlflow
mlflow.set_tracking_uri(URL); mlflow.set_experiment("e")
with mlflow.start_run():
    mlflow.log_metric("loss", 1); mlflow.log_artifact("model.pt")
mlflow.MlflowClient(URL, URL).create_registered_model("m")
""",
    "comet_ml": """
import comet_ml
for make in (comet_ml.Experiment, lambda: comet_ml.start(online=True)):
    run = make(); run.log_metric("loss", 1); run.log_model("m", "model.pt"); run.end()
""",
    "huggingface_hub": """
import huggingface_hub as hub
name = hub.create_repo("model", exist_ok=True).repo_id
hub.upload_file(path_or_fileobj="model.pt", path_in_repo="model.pt", repo_id=name).commit_url
hub.HfApi().upload_folder(repo_id=name, folder_path=".", run_as_future=True).result()
""",
    "transformers": """
import transformers as t
model = t.GPT2LMHeadModel(t.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1))
arguments = t.TrainingArguments("out", use_cpu=True, report_to=[], push_to_hub=True)
t.Trainer(model, arguments).push_to_hub(); model.push_to_hub("someone/model")
""",
}


@pytest.mark.parametrize("library", SCRIPTS)
def test_nothing_is_published(command, loopback_only, tmp_path, library, monkeypatch):
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    (tmp_path / "it.py").write_text(f"import os; URL = os.environ['URL']{SCRIPTS[library]}")
    within = [*loopback_only, sys.executable, Path(__file__).with_name("services.py")]
    result = command("it.py", within=within)
    assert "published: False" in result.text and "watching failed" not in result.text
    assert "no training was seen" in result.report["error"]
    plain = subprocess.run([*within, sys.executable, "it.py"], cwd=tmp_path, capture_output=True)
    assert b"published: True" in plain.stdout
