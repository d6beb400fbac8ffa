"""Measures the SVG that a reader gets, and compares it with the pipeline."""

import random
import re
from collections import defaultdict
from itertools import combinations, pairwise
from typing import NamedTuple
from xml.etree import ElementTree

import networkx as nx
import pytest

from submitter.api.pipeline import Pipeline, frozen_plan
from submitter.views import graph, graphviz_process
from submitter.views.graphviz_process import LayoutError
from submitter.views.rendering import render
from tests.helpers import recorded_workflow

from .conftest import MARKUP

ARROW = 8


class Area(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def meets(self, other):
        across = self.left < other.right and other.left < self.right
        return across and self.top <= other.bottom and other.top <= self.bottom

    def holds(self, other):
        across = self.left <= other.left and other.right <= self.right
        return across and self.top <= other.top and other.bottom <= self.bottom


def segments(path):
    """Yield the control points of each piece of a path. A piece lies within their bounds."""
    for command, text in re.findall(r"([A-Za-z])([^A-Za-z]*)", path):
        numbers = list(map(float, text.split()))
        if command == "M":
            here = tuple(numbers)
            continue
        points = {"H": [(numbers[0], here[1])], "C": list(zip(numbers[::2], numbers[1::2], strict=False))}[command]
        yield [here, *points]
        here = points[-1]


class Picture:
    """A drawing, read back from its SVG. Names are those that can be seen."""

    def __init__(self, svg):
        root = ElementTree.fromstring(svg)
        self.area = Area(0, 0, float(root.get("width")), float(root.get("height")))
        self.boxes, self.frames, names = {}, {}, {}
        for group in root.iterfind("{*}g[@data-box]"):
            name = names[group.get("data-box")] = "".join(line.text for line in group.iterfind(".//{*}tspan"))
            (x, y), rect = map(float, re.findall(r"[-\d.]+", group.get("transform"))), group.find(".//{*}rect")
            area = Area(x, y, x + float(rect.get("width")), y + float(rect.get("height")))
            (self.frames if group.get("class") == "frame" else self.boxes)[name] = area
        assert len(set(names.values())) == len(names)
        paths = {(names[p.get("data-from")], names[p.get("data-to")]): p for p in root.iterfind(".//*[@data-from]")}
        self.edges = {ends: list(segments(path.get("d"))) for ends, path in paths.items()}
        self.dashed = {ends for ends, path in paths.items() if "each" in path.get("class")}

    def check(self):
        everything = {**self.boxes, **self.frames}
        assert all(map(self.area.holds, everything.values()))
        assert not any(a.meets(b) for a, b in combinations(self.boxes.values(), 2))
        for include, frame in self.frames.items():
            for name, area in everything.items():
                if name.startswith(f"{include}/"):
                    assert frame.holds(area)
                elif not f"{include}/".startswith(f"{name}/"):
                    assert not frame.meets(area)
        for (source, target), pieces in self.edges.items():
            start, end = self.boxes[source], self.boxes[target]
            assert pieces[0][0] == pytest.approx((start.right, (start.top + start.bottom) / 2), abs=1)
            assert pieces[-1][-1] == pytest.approx((end.left - ARROW, (end.top + end.bottom) / 2), abs=1)
            for points in pieces:
                xs, ys = zip(*points, strict=True)
                assert all(a <= b for a, b in pairwise(xs)), f"{source} -> {target} turns back"
                bounds = Area(xs[0], min(ys), xs[-1], max(ys))
                assert self.area.holds(bounds)
                assert not any(map(bounds.meets, self.boxes.values())), f"{source} -> {target} crosses a box"
        # Where two edges run on one line, a reader could change from one to the other. That must lead to no false pair.
        lines = defaultdict(list)
        for ends, pieces in self.edges.items():
            for (left, y), (right, _) in (piece for piece in pieces if len(piece) == 2):
                lines[y].append((left, right, *ends))
        for a, b in (pair for on_one_line in lines.values() for pair in combinations(on_one_line, 2)):
            assert max(a[0], b[0]) >= min(a[1], b[1]) or a[2] == b[2] or a[3] == b[3]
        return self

    def check_against(self, nodes):
        """Every dependency can be followed, no edge is made up, and siblings share a column."""
        true = nx.DiGraph({name: node["needs"] for name, node in nodes.items()}).reverse()
        assert self.boxes.keys() == nodes.keys()
        assert self.edges.keys() == set(nx.transitive_reduction(true).edges)
        columns = {}
        for name, node in nodes.items():
            if node["needs"]:
                assert columns.setdefault(frozenset(node["needs"]), self.boxes[name].left) == self.boxes[name].left


def node(*needs, **more):
    return {"command": "true", "needs": list(needs), **more}


def planned(project, nodes, **flags):
    return frozen_plan(Pipeline.load(project.pipeline(nodes)), **flags)


def picture(plan, folded=(), only=None):
    drawing = graph.page_drawing(plan, folded, only)
    return Picture(render("views/graph.svg.j2", plan=plan, status=None, graph=drawing, link=None)).check()


def random_nodes(rng, count, pad=(0, 0, 3, 14)):
    nodes = {}
    for index in range(count):
        nodes[f"n{index}{'_long' * rng.choice(pad)}"] = node(*rng.sample(list(nodes), min(index, rng.randint(0, 3))))
    return nodes


@pytest.mark.parametrize(
    "name", ["1000genome-chameleon-8ch-250k-001", "montage-chameleon-2mass-005d-001", "sarek-dirt02-001"]
)
def test_in_recorded_workflows_no_edge_crosses_a_box_and_every_edge_points_forward(project, shared_data, name):
    nodes = recorded_workflow(shared_data("workflows") / f"{name}.json")
    project.pipeline(nodes)
    Picture(project.cli("graph", "pipeline.json", "--format", "svg").stdout).check().check_against(nodes)


@pytest.mark.parametrize("count", [1, 10, 30, 150, 500])
def test_random_graphs(project, count):
    nodes = random_nodes(random.Random(count), count)
    picture(planned(project, nodes)).check_against(nodes)


def test_ten_siblings_share_a_column_and_a_long_edge_goes_around_them(project):
    nodes = {"first": node(), **{f"s{i}": node("first") for i in range(10)}, "side": node()}
    nodes |= {"early": node("side"), "next": node("s3"), "last": node("next", "s9", "first", "early")}
    drawn = picture(planned(project, nodes))
    drawn.check_against(nodes)
    assert len({drawn.boxes[f"s{i}"].left for i in range(10)}) == 1


@pytest.mark.parametrize("seed", range(4))
def test_random_nested_includes_open_and_folded(project, seed):
    rng = random.Random(seed)

    def with_includes(count, file):
        nodes = random_nodes(rng, count)
        for name in rng.sample(list(nodes), 2):
            nodes[name] = {"include": file, "needs": nodes[name]["needs"]}
        return nodes

    project.write("inner.json", {"nodes": random_nodes(rng, 4)})
    project.write("middle.json", {"nodes": with_includes(6, "inner.json")})
    plan = planned(project, with_includes(12, "middle.json"))
    whole = picture(plan)
    assert whole.frames.keys() == plan.includes.keys()
    folded = rng.sample(sorted(plan.includes), 3)
    box_of = {name: min((i for i in folded if name.startswith(f"{i}/")), key=len, default=name) for name in whole.boxes}
    drawn = picture(plan, folded)
    assert drawn.boxes.keys() == set(box_of.values())
    assert drawn.edges.keys() == {(box_of[a], box_of[b]) for a, b in whole.edges if box_of[a] != box_of[b]}


def test_an_edge_is_left_out_only_if_a_path_implies_it(project):
    nodes = {"a": node(chunks=2), "b": node(needs_each="a"), "c": node("a", "b"), "d": node("b", "c")}
    drawn = picture(planned(project, nodes))
    # A path that starts with a chunk-by-chunk edge does not imply a wait for the whole node, so a -> c stays.
    assert (set(map("".join, drawn.edges)), drawn.dashed) == ({"ab", "ac", "bc", "cd"}, {("a", "b")})


def test_an_include_stays_open_if_a_path_leaves_it_and_comes_back(project):
    inner = {"a": node(), "b": {"command": "ls {{ params.from }}"}}
    project.write("inner.json", {"params": {"from": "."}, "nodes": inner})
    nodes = {
        "loop": {"include": "inner.json", "params": {"from": "{{ nodes.between.out }}"}},
        "between": node("loop/a"),
        "plain": {"include": "inner.json", "needs": ["between"]},
    }
    drawn = picture(planned(project, nodes), ["loop", "plain"])
    assert drawn.edges.keys() == {("loop/a", "between"), ("between", "loop/b"), ("between", "plain")}


def test_only_a_lineage_or_only_a_part_of_an_include(project):
    project.write("inner.json", {"nodes": {"a": node(), "b": node("a"), "c": node()}})
    nodes = {"top": node(), "in": {"include": "inner.json", "needs": ["top"]}, "out": {"include": "inner.json"}}
    nodes |= {"aunt": node("top"), "end": node("in/b", "aunt")}
    plan = planned(project, nodes)
    assert picture(plan, only="in/a").boxes.keys() == {"top", "in/a", "in/b", "end"}
    assert picture(plan, ["in"], only="in").boxes.keys() == {"top", "in", "end"}
    part = picture(planned(project, nodes, to=["in/a"]), ["out"])
    assert (part.boxes.keys(), part.frames.keys()) == ({"top", "in/a"}, {"in"})


def test_names_are_shown_whole(project):
    names = [MARKUP, f"{'x' * 40}1{'x' * 40}", f"{'x' * 40}2{'x' * 40}", "名前" * 20, 'a" -> "b', "\\N", "a  b"]
    nodes = {name: node() for name in names}
    picture(planned(project, nodes)).check_against(nodes)


def test_a_layout_is_computed_once(project, monkeypatch):
    plan = planned(project, {"a": node(), "b": node("a")})
    first = graph.page_drawing(plan, ())
    monkeypatch.delattr(graphviz_process, "subprocess")
    assert graph.page_drawing(plan, ()) == first


def test_a_page_has_limits_and_the_svg_file_has_none(project, monkeypatch):
    plan = planned(project, {"a": node(), "b": node("a")})
    monkeypatch.setattr(graph, "TIME_LIMIT_S", 1e-6)
    with pytest.raises(LayoutError, match=r"takes over .* `submit graph --format svg` has no time limit"):
        graph.page_drawing(plan, ())
    monkeypatch.setattr(graph, "MAX_BOXES", 1)
    drawings, problem = graph.report_drawings(plan)
    assert (drawings, "it has 2 boxes" in problem, len(graph.whole_drawing(plan).boxes)) == ([], True, 2)


def test_without_graphviz_the_drawing_is_still_true(project, monkeypatch):
    missing = "libXrender.so.1: cannot open shared object file: No such file or directory"
    monkeypatch.setenv("PYTHONPATH", str(project.write("site/pygraphviz.py", f"raise ImportError({missing!r})").parent))
    project.pipeline(nodes := random_nodes(random.Random(1), 60))
    drawn = project.cli("graph", "pipeline.json", "--format", "svg", "-v")
    assert missing in drawn.stderr
    Picture(drawn.stdout).check().check_against(nodes)
