"""Short ways to put questions to an engine."""

from mircaps_build.engines import Job


def rounds_job(key, image, *rounds):
    """A job whose result is its key and the replies of all its rounds, in one list."""

    def dialogue():
        replies = []
        for asks in rounds:
            replies += yield asks
        return key, replies

    return Job(image if callable(image) else lambda: image, dialogue())


def ask(engine, images, *rounds):
    """The replies for each image, in the order of the images."""
    results = dict(engine.run(rounds_job(index, image, *rounds) for index, image in enumerate(images)))
    assert sorted(results) == list(range(len(images)))
    return [results[index] for index in range(len(images))]
