"""The daemon's real ledger, store and release repository, to which a test hands verdicts and trial results."""

import shutil
import tempfile
from pathlib import Path

from sites import SLOT, merged, model, slot_fields

from interlock.artifacts.keys import make_keys
from interlock.artifacts.store import digest_of
from interlock.controller.binding import Binding
from interlock.controller.prediction import Abstention
from interlock.controller.runner import Model
from interlock.controller.selftest import prepare_model
from interlock.daemon import admission, promotion
from interlock.daemon.manifest import freeze
from interlock.daemon.publishing import Publisher
from interlock.daemon.registry import Registry
from interlock.daemon.state import StateFolder
from interlock.daemon.verdicts import verdict_body
from interlock.gates.policy import SlotPolicy
from interlock.gates.result import Check, Findings, GateResult

BINDING = Binding("x", {role: role for role in ("value", "sigma", "abstain")})
BUDGET = 8


def result(name, passed, **evidence):
    return GateResult.of(name, Findings([Check(f"{name}.case", passed, "as the test says")], evidence))


class Books:
    """The daemon's bookkeeping, without its loops."""

    def __init__(self):
        self.folder, self.now = Path(tempfile.mkdtemp(dir="/dev/shm")), 1.8e9  # in memory: thousands of fsyncs
        self.state = StateFolder(self.folder / "state")
        for name in ("train", "holdout"):
            (self.folder / name).write_text(name)
        data = {name: self.folder / name for name in ("train", "holdout")}
        self.fields = merged(slot_fields(), {"data": data, "looks": {"budget": BUDGET}})
        make_keys(self.state.keys, self.now)
        self.open()

    def open(self):
        self.registry = Registry(self.state, lambda: self.now)
        self.ledger, self.publisher = self.registry.ledger, Publisher(self.registry, self.state.keys)
        self.edit()

    def close(self):
        self.ledger.close()
        shutil.rmtree(self.folder)

    def edit(self, **changes):
        self.fields = merged(self.fields, changes)
        self.registry.adopt([freeze(SlotPolicy.model_validate(self.fields), self.state)])
        self.settle()

    def settle(self):
        promotion.advance(self.registry, SLOT)
        self.publisher.publish(SLOT)

    def submit(self, number, note=None):
        files = {"candidate.onnx": self.state.store.put(model(number / 100))}
        files |= {"log.txt": self.state.store.put(note)} if note else {}
        return admission.receive(self.registry, SLOT, f"run-{number}", files, "submit", "author")

    def judge(self, candidate, passed, basis=None):
        store, frozen = self.state.store, self.registry.slots[SLOT]
        onnx = Model(store.get(store.get_json(candidate.tree)["candidate.onnx"]), BINDING)
        admission.open_look(self.registry, candidate, frozen.policy, onnx.identity, [frozen.data])
        kept = {
            "onnx": onnx.digest,
            "identity": onnx.identity,
            "binding": BINDING.to_json(),
            "shape": digest_of(frozen.slot.signature.shape),
            "abstention": Abstention().to_json(),
            "prepared": store.put_json(prepare_model(onnx, frozen.slot.signature, None)),
        }
        body = verdict_body(store, [result("accuracy", passed, score=int(candidate.name[4:]))], kept)
        body |= {"basis": basis or self.registry.basis(SLOT), "manifest": frozen.manifest}
        recorded = admission.record_verdict(self.registry, candidate.id, body)
        self.settle()
        return recorded

    def end_trial(self, passed):
        if candidate := promotion.seated(self.registry, SLOT):
            promotion.record_trial(self.registry, candidate, result(promotion.TRIALS[candidate.state], passed))
            self.settle()
        return candidate

    def promote(self, number, note=None):
        self.judge(candidate := self.submit(number, note), True)
        self.end_trial(True)
        promotion.approve(self.registry, candidate, "reviewed", "operator")
        self.settle()
        return candidate.id
