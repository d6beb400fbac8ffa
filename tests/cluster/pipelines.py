"""Random pipelines for the simulation, and a model of what they mean. The model uses none of the product's code."""

import re
from itertools import product

ROWS = [
    {"sample": "A", "lane": "x", "mem": "100M", "range": "1-3"},
    {"sample": "B", "lane": "y", "mem": "200M", "range": "7"},
    {"sample": "C", "lane": "x", "mem": "100M", "range": "4-5"},
    {"sample": "D", "lane": "y", "mem": "100M", "range": "2"},
]
FILES = {
    **{f"list{count}": "".join(f"item {index}\n" for index in range(count)) for count in (0, 1, 4)},
    **{
        f"rows{count}.csv": "".join(",".join(row) + "\n" for row in [ROWS[0], *map(dict.values, ROWS[:count])])
        for count in range(5)
    },
}
"""The item lists and tables that a pipeline may name. Each name has the number of entries."""
MAX_CHUNKS_TO_SPLIT = 4
LEFT_OUT = ("skipped", "allowed")
DONE = ("succeeded", *LEFT_OUT)


def plain_pipeline(rng):
    """Makes nodes whose chunks are linked only by number."""
    nodes, counts = {}, {}
    for name in (f"n{index}" for index in range(rng.randint(1, 6))):
        count = counts[name] = rng.choice([0, 1, 1, 4, 4, 4])
        parents = rng.sample(sorted(nodes), min(len(nodes), rng.randint(0, 2)))
        each = [parent for parent in parents if counts[parent] == count and rng.random() < 0.7]
        nodes[name] = {
            "command": "x",
            "chunks": {"from": f"list{count}"} if parents and not each and rng.random() < 0.3 else count,
            "needs": [parent for parent in parents if parent not in each],
            "needs_each": each,
            **_job_keys(rng),
        }
    return nodes


def _job_keys(rng):
    return {
        "pack": rng.choice([1, 1, 2, 3]),
        "retries": rng.choice([0, 1, 3]),
        "max_parallel": rng.choice([None, None, None, 1, 2]),
    }


def item_pipeline(rng):
    """Makes nodes that are linked by item, and that may batch, skip, allow failures and checkpoint."""
    nodes = {}
    for name in (f"n{index}" for index in range(rng.randint(2, 5))):
        model = Model(nodes)
        node = nodes[name] = {"command": "x", "chunks": _random_chunks(rng, model), **_job_keys(rng)}
        items, links = model.chunks_of(node)
        others = [other for other in model.items if other not in links and rng.random() < 0.25]
        alike = [o for o in others if len(model.items[o]) == len(items)]
        node["needs_each"] = [other for other in alike if rng.random() < 0.7]
        node["needs"] = [other for other in others if other not in node["needs_each"]]
        optional = {
            "batch": (0.2, [2, 3]),
            "order": (0.2, ["preview"]),
            "when": (0.25, ["ask", "ask", "ask", "ask", False]),
            "allow_failures": (0.35, [1, 2, "50%", "100%"]),
        }
        node.update({key: rng.choice(values) for key, (share, values) in optional.items() if rng.random() < share})
        if items and "mem" in items[0] and rng.random() < 0.3:
            node["resources"] = {"memory": "{{ item.mem }}"}
        if "batch" not in node and rng.random() < 0.2:
            node.update(checkpoint={"max": 2}, pack=1)
        node["command"] += " {{ batch.items }}" if "batch" in node else " {{ chunk.out }}"
        for other in (*links, *others):
            if "batch" not in nodes[other] and rng.random() < 0.7:
                is_one = other == node["chunks"].get("each") and rng.random() < 0.5
                node["command"] += f" {{{{ nodes.{other}.{'chunk.out' if is_one else 'outs'} }}}}"
    return nodes


def unpacked_pipeline(rng):
    """Makes nodes with items, in which nothing but its prerequisites may hold a chunk back."""
    nodes = item_pipeline(rng)
    for node in nodes.values():
        node.update(pack=1, max_parallel=None, needs=node["needs"] + node.pop("needs_each"))
        node.pop("checkpoint", None)
        node.update({"batch": 1} if "batch" in node else {})
    return nodes


def _random_chunks(rng, model):
    parent, kind = rng.choice(list(model.items) or [None]), rng.random()
    items = model.items.get(parent)
    if items and items[0] and kind < 0.3:
        return {"group": parent, "by": rng.sample(sorted(items[0]), min(len(items[0]), rng.choice([1, 1, 2])))}
    if parent and kind < 0.7:
        rule, fields, count = {"each": parent}, items[0] if items else {}, len(items)
    elif kind > 0.93:
        return {"from": f"list{rng.choice([1, 4])}"} if parent else {"count": 4}
    else:
        count, fields = rng.choice([0, 1, 2, 3, 3, 4, 4, 4]), ROWS[0]
        rule = {"table": f"{{{{ nodes.{parent}.out }}}}/" * bool(items and rng.random() < 0.7) + f"rows{count}.csv"}
    if count <= MAX_CHUNKS_TO_SPLIT and rng.random() < 0.4:
        if "range" in fields and "frame" not in fields and rng.random() < 0.5:
            rule["frames"] = "{{ item.range }}"
        else:
            rule["matrix"] = {f"m{len(model.items)}": ["p", "q"]}
    return rule


class Model:
    """Knows each chunk's fields and partners. `same_chunk` gives the partners under `needs_each`."""

    def __init__(self, nodes, same_chunk=lambda chunk: [chunk]):
        self.nodes, self._same_chunk = dict(nodes), same_chunk
        self.items, self.links, self.needs = {}, {}, {}
        self.tables = {name: [] for name in nodes}
        """By node: the files that it writes for others to read as tables."""
        self.late = set()
        """The nodes whose chunks may be known only at run time."""
        for name, node in nodes.items():
            self.items[name], self.links[name] = self.chunks_of(node)
            self.needs[name] = list(node.get("needs", ()))
            if "from" in (rule := _rule(node)):
                # An item list is read only once all of the node's prerequisites have finished.
                self.needs[name] += node.get("needs_each", ())
            if written := re.fullmatch(r"{{ nodes\.(\w+)\.out }}/(.+)", str(rule.get("table"))):
                self.needs[name].append(written[1])
                self.tables[written[1]].append(written[2])
            if written or "from" in rule or (rule.get("each") or rule.get("group")) in self.late:
                self.late.add(name)
        self.tasks = [(name, chunk) for name, items in self.items.items() for chunk in range(len(items))]

    def chunks_of(self, node):
        """Returns each chunk's fields and, by linked node, each chunk's partners."""
        rule = _rule(node)
        parent = rule.get("each") or rule.get("group")
        if "each" in rule:
            chunks = [(item, [index]) for index, item in enumerate(self.items[parent])]
        elif "group" in rule:
            chunks = _groups(self.items[parent], rule["by"])
        elif isinstance(table := rule.get("table"), list):
            chunks = [(row, []) for row in table]
        elif table:
            chunks = [(row, []) for row in ROWS[: int(table[-5])]]
        else:
            chunks = [({}, [])] * (int(rule["from"][-1]) if "from" in rule else rule["count"])
        for field, values in rule.get("matrix", {}).items():
            chunks = [({**item, field: value}, partners) for (item, partners), value in product(chunks, values)]
        if "frames" in rule:
            chunks = [({**item, "frame": f}, partners) for item, partners in chunks for f in _frames(item["range"])]
        links = {other: list(map(self._same_chunk, range(len(chunks)))) for other in node.get("needs_each", ())}
        if parent:
            links[parent] = [partners for _, partners in chunks]
        return [item for item, _ in chunks], links

    def partners(self, name, chunk):
        """Returns, by node, the tasks that this one waits for."""
        chunks = {other: links[chunk] for other, links in self.links[name].items()}
        chunks.update({other: range(len(self.items[other])) for other in self.needs[name] if other not in chunks})
        return {other: [(other, index) for index in indices] for other, indices in chunks.items()}

    def states(self, succeeded, told_to_skip, failed):
        """Returns each task's state: one of DONE, or else "ready" or "waiting", even if it has failed."""
        states, complete, left_out = {}, set(), set()
        for name, node in self.nodes.items():
            tasks, links = [(name, chunk) for chunk in range(len(self.items[name]))], self.links[name]
            is_cut_off = node.get("when") is False or not left_out.isdisjoint([*self.needs[name], *links])
            has_needs = complete.issuperset([*self.needs[name], *(() if tasks else links)])
            for task in tasks:
                awaited = [[states[other, index] for index in links[other][task[1]]] for other in links]
                if is_cut_off or task in told_to_skip or any(set(words) <= set(LEFT_OUT) for words in awaited):
                    states[task] = "skipped"
                elif has_needs and all(word in DONE for words in awaited for word in words):
                    states[task] = "succeeded" if task in succeeded else "ready"
                else:
                    states[task] = "waiting"
            if len(unfinished := [task for task in tasks if states[task] not in DONE]) <= self._allowance(name):
                states.update({task: "allowed" for task in unfinished if task in failed and states[task] == "ready"})
            if has_needs and all(states[task] in DONE for task in tasks):
                complete.add(name)
            if all(states[task] in LEFT_OUT for task in tasks) if tasks else is_cut_off:
                left_out.add(name)
        return states

    def _allowance(self, name):
        allowed = self.nodes[name].get("allow_failures", 0)
        return allowed if isinstance(allowed, int) else int(allowed[:-1]) * len(self.items[name]) // 100


def _rule(node):
    return node["chunks"] if isinstance(node["chunks"], dict) else {"count": node["chunks"]}


def _frames(text):
    return map(str, range(int(text.split("-")[0]), int(text.split("-")[-1]) + 1))


def _groups(items, by):
    groups = {}
    for index, item in enumerate(items):
        groups.setdefault(tuple(item[field] for field in by), []).append(index)
    kept = [f for f in (items[0] if items else ()) if all(len({items[i][f] for i in g}) == 1 for g in groups.values())]
    return [({field: items[group[0]][field] for field in kept}, group) for group in groups.values()]
