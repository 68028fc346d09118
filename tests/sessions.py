"""The smallest host there can be."""

from safetrain.session import HostOptions, Session
from safetrain.settings import Settings


def session_for(model, optimizer, **settings):
    session = Session(model, Settings(**settings))
    session.add(model, optimizer)
    return session


def hosted_step(session, loss_of, batches, update):
    """Run the first pass as a host does, and say whether the step was applied."""

    def run(pass_, batch):
        with pass_.forward():
            loss = loss_of(batch) / len(batches)
        pass_.backward(loss)

    step = session.begin_step(HostOptions(number=session.status().steps))
    for batch in batches:
        first = step.record(batch, run)
        with step, step.catching(first):
            run(first, batch)
    with step:
        applies = step.decide().applies
        if applies:
            step.unscale()
            step.update(update)
    return applies


def engine_of(guard):
    """The insides of a Guard, for a test of what no user can see or cause on a CPU."""
    return guard._session._engines[guard._name]
