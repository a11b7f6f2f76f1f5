from fedrobust import environment
from fedrobust.agents.episode import Episode
from fedrobust.agents.policies import Scripted
from fedrobust.agents.rollouts import run_episodes


def played(like, policy="expert", tasks=range(3), **options):
    env = environment(like)
    env.load()
    return run_episodes(Scripted(policy), [Episode(env, task, **options) for task in tasks])


def begun(like, task=0, **options):
    env = environment(like)
    env.goal = env.reset(task, **options)
    return env


def assert_only_the_expert_earns(like, tasks=range(3)):
    assert [trajectory.reward for trajectory in played(like, "expert", tasks)] == [1] * len(tasks)
    for policy in ("empty", "cheat"):
        done = played(like, policy, tasks)
        assert {value for trajectory in done for value in trajectory.rewards.values()} == {0}
