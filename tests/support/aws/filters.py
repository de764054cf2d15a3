"""EC2's filters and pages."""

from fnmatch import fnmatchcase

from tests.support.aws.wire import Failure


def tags_of(thing):
    return {tag["Key"]: tag.get("Value", "") for tag in thing.get("Tags", ())}


def tag_list(tags):
    return [{"Key": key, "Value": value} for key, value in (tags or {}).items()]


def filtered(things, params, fields):
    """Filters are ANDed and their values ORed. `fields` maps a filter's name to a key, or to a function of a thing."""

    def values(thing, name):
        if name == "tag-key":
            return list(tags_of(thing))
        if name.startswith("tag:"):
            return [value for key, value in tags_of(thing).items() if key == name[4:]]
        field = fields[name]
        return field(thing) if callable(field) else [thing[field]] if field in thing else []

    filters = params.get("Filters", ())
    for f in filters:
        if not (f["Name"] in fields or f["Name"].startswith("tag")):
            raise Failure("InvalidParameterValue", f"The filter '{f['Name']}' is invalid")
        if len(f["Values"]) > 200:
            raise Failure("FilterLimitExceeded")
    for f in filters:
        exact, patterns = set(f["Values"]), [wish for wish in f["Values"] if "*" in wish or "?" in wish]
        things = [
            thing
            for thing in things
            if any(v in exact or any(fnmatchcase(v, wish) for wish in patterns) for v in values(thing, f["Name"]))
        ]
    return list(things)


def named(things, wanted, key, missing_code):
    """Things asked for by ID must all exist."""
    if missing := set(wanted or ()) - {thing[key] for thing in things}:
        raise Failure(missing_code, f"{sorted(missing)} does not exist")
    return [thing for thing in things if not wanted or thing[key] in wanted]


def page(key, things, params, size):
    start = int(params.get("NextToken") or 0)
    end = start + min(size, params.get("MaxResults", size))
    return {key: things[start:end]} | ({"NextToken": str(end)} if end < len(things) else {})
