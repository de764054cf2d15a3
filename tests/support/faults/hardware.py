"""What makes a catalogue less plain than its figures: estimated sizes, extras and specialised types."""

from dataclasses import replace

from nodesmith.cluster.catalogue import InstanceSurcharges


def as_on_ec2(types, random):
    """Half of the seeds keep the catalogue as it is."""
    if random.random() < 0.5:
        return types
    extras = InstanceSurcharges(random.choice([0.002, 0.02]), random.choice([0, 0.005]))
    specialised = random.choice([None, *(type_.name for type_ in types)])
    return tuple(
        replace(
            type_,
            offerings=tuple(replace(offering, extras=extras) for offering in type_.offerings),
            nominal_memory=int(type_.capacity["memory"] / 0.925),
            specialised=type_.name == specialised,
        )
        for type_ in types
    )
