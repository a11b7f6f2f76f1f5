"""An environment that the tiny model learns in a moment."""

import fedrobust


class Door(fedrobust.Environment):
    def begin(self, rng):
        return f"Open door {rng.integers(100, 999)}."

    def verify(self):
        return {"open": self.state.get("open", 0)}

    def expert(self):
        yield fedrobust.Call("push")

    @fedrobust.tool
    def push(self):
        self.done = self.state["open"] = True
        return "Open."


DOOR = Door(offer=["push"])
LEARNS = {
    "rounds": 4,
    "members.count": 2,
    "lora.rank": 32,
    "lora.modules": ["all-linear"],
    "train.steps": 20,
    "train.batch_size": 1,
    "train.learning_rate": 0.005,
    "agent.experts": 8,
    "agent.seed_rounds": 2,
    "agent.episodes": 4,
    "agent.test_episodes": 6,
    "agent.max_tokens": 64,
    "agent.max_steps": 1,
    "evaluation.every": 0,
    "evaluation.samples": 1,
}
