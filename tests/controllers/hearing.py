from nodesmith.api.kinds import EVENT


def told(world, reason):
    """For each event with this reason, the kind of its object and its type."""
    server = world.cluster.server
    bodies = (server.body(EVENT, key) for key in server.all(EVENT))
    return sorted((b["involvedObject"]["kind"], b["type"]) for b in bodies if b["reason"] == reason)
