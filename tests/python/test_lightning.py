"""Lightning's ModelParallelStrategy with `regraft.compile`, beside its DDP."""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import regraft
from models import VOCABULARY, llama
from ranks import SHARD_ALL, as_under_torchrun, assert_same, assert_same_weights, on_ranks

IDS = torch.randint(VOCABULARY, (16, 6), generator=torch.Generator().manual_seed(0))


def fitted(folder, ours, epochs, resume=None, distributed=True):
    import lightning  # which is slow to import
    from lightning.fabric.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Tuned(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.model, self.losses = llama(layers=1), []

        def configure_model(self):
            if ours and not regraft.is_compiled(self.model):
                regraft.compile(self.model, ["zero3", "schedule"], options=SHARD_ALL)

        def training_step(self, ids):
            self.losses.append(loss := self.model(input_ids=ids, labels=ids).loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01, eps=1e-3)

    ranks = dist.get_world_size()
    strategy = ModelParallelStrategy(ranks, 1, save_distributed_checkpoint=distributed)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=strategy if ours else "ddp",
        plugins=TorchElasticEnvironment(),
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=0.1,
        use_distributed_sampler=False,
        logger=False,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = DataLoader(IDS[dist.get_rank() :: ranks], 4 // ranks)
    trainer.fit(module := Tuned(), data, ckpt_path=resume)
    return module


def like_ddp(folder, resumes):
    as_under_torchrun()
    stock = fitted(folder / f"stock {resumes}", False, 2)
    for distributed in (True, False):
        own = folder / f"ours {distributed}"
        ours = fitted(own, True, 2, own / "epoch=0.ckpt" if resumes else None, distributed)
        assert len(ours.losses) == (4 if resumes else 8)
        assert_same(ours.losses, stock.losses[-len(ours.losses) :])
        assert_same_weights(ours, stock)


def test_it_trains_as_on_ddp_and_resumes_on_one_rank(tmp_path):
    on_ranks(2, like_ddp, tmp_path, False)
    on_ranks(1, like_ddp, tmp_path, True)
