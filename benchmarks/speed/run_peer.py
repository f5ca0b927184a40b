"""Runs one workload in Stable-Baselines3 or SBX, in that peer's own environment, until it is stopped."""

import importlib
import json
import sys

import counting
from stable_baselines3.common.vec_env import DummyVecEnv


def main(library: str, workload: dict, bursts: bool) -> None:
    module = importlib.import_module({"sb3": "stable_baselines3", "sbx": "sbx"}[library])
    agent, num_envs = workload["agent"], workload["num_envs"]
    env = DummyVecEnv([lambda: counting.make(workload["env"])] * num_envs)
    if workload["algorithm"] == "ppo":
        minibatch = num_envs * agent["unroll_length"] // agent["num_minibatches"]
        settings = {"n_steps": agent["unroll_length"], "batch_size": minibatch, "n_epochs": agent["num_epochs"]}
        updates_per_train = agent["num_epochs"] * agent["num_minibatches"]
    else:
        steps_per_update = round(agent["batch_size"] / agent["samples_per_insert"])
        period = max(num_envs, steps_per_update * (agent["num_sgd_steps_per_step"] if bursts else 1))
        updates_per_train = period // steps_per_update
        settings = {
            "batch_size": agent["batch_size"],
            "buffer_size": agent["max_replay_size"],
            "learning_starts": agent["min_replay_size"],
            "train_freq": period // num_envs,
            "gradient_steps": updates_per_train,
        }
    if workload["algorithm"] == "dqn":  # a random action skips the policy call, so the schedules must agree
        settings |= {"exploration_fraction": 1e-9, "exploration_final_eps": agent["epsilon_end"]}
    counters = counting.counters()

    class Counting(getattr(module, workload["algorithm"].upper())):
        def train(self, *arguments, **keywords):
            super().train(*arguments, **keywords)
            counters[counting.UPDATES] += keywords.get("gradient_steps", updates_per_train)
            counters[counting.STEPS_AT_UPDATE] = self.num_timesteps

    Counting("MlpPolicy", env, policy_kwargs={"net_arch": agent["hidden_sizes"]}, seed=0, **settings).learn(10**9)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), bursts=sys.argv[3] == "bursts")
