"""Trains R2D2. Try `python run_r2d2.py --run_distributed`, or `--help` for every flag."""

from rltoolkit import cli, environments, experiments


def main() -> None:
    flags = cli.parse_flags("r2d2")
    from rltoolkit.agents import r2d2  # this loads JAX, which --help need not wait for

    config = experiments.ExperimentConfig(
        agent=r2d2.R2D2(**flags.hyperparameters),
        # Any `lambda seed: make_env()` can stand here, if it returns a new env on every call.
        # Unless you pass --env_name, such a run takes no task's preset, and has a folder of its own.
        environment_factory=environments.NamedEnvironment(flags.env_name),
        # Without a factory the spec picks the networks: an MLP for vectors, a CNN for images.
        network_factory=None,
        **flags.settings,
    )
    cli.train(config, flags)


if __name__ == "__main__":
    main()
