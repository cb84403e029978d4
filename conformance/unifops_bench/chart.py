"""A run's ratios as an SVG bar chart. It has no background, and its colours read on light and dark pages alike."""

import math
from xml.etree import ElementTree

from unifops_bench.report import Report, threads

_TEXT, _FASTER, _SLOWER = "#767f8a", "#2f81f7", "#db6d28"
_LETTER, _ROW, _TOP, _PLOT, _GAP = 7, 26, 72, 340, 12  # pixels


def svg(report: Report) -> str:
    """Bars grow from 1x on a logarithmic axis, so that twice as slow looks as large as twice as fast."""
    results = report.ordered
    ratios = [each.ratio(each.judged) for each in results]
    marks = [math.log2(each) for each in (1, 2, *ratios, *(each.target for each in results)) if each]
    low, high = math.floor(2 * min(marks)) / 2, math.ceil(2 * max(marks)) / 2
    left = 2 * _GAP + _LETTER * max((len(each.name) for each in results), default=0)
    right, bottom = left + _PLOT, _TOP + _ROW * len(results)
    width = right + 90 + _LETTER * max((len(each.peers[0].name) for each in results if each.peers), default=8)
    root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", role="img", fill=_TEXT)
    root.attrib |= {"width": str(width), "height": str(bottom + 28), "viewBox": f"0 0 {width} {bottom + 28}"}
    root.attrib |= {"font-family": "system-ui, 'Segoe UI', Helvetica, Arial, sans-serif", "font-size": "13"}

    def add(tag: str, text: str | None = None, **attributes: object) -> None:
        named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
        ElementTree.SubElement(root, tag, named).text = text

    def x(ratio: float) -> int:
        return round(left + _PLOT * (math.log2(ratio) - low) / (high - low))

    title = "How many times faster than the fastest peer"
    about = [report.processor, *(threads(each.threads) for each in report.surveys[:1])]
    key = " A tick marks the target." if any(each.target for each in results) else ""
    add("title", title)
    add("text", title, x=_GAP, y=24, font_size=17, font_weight=600)
    add("text", f"{', '.join(about)}.{key}", x=_GAP, y=45)
    for power in range(math.ceil(low), math.floor(high) + 1):
        at = x(2.0**power)
        add("line", x1=at, x2=at, y1=_TOP - 6, y2=bottom + 2, stroke=_TEXT, opacity=0.25 if power else 1)
        add("text", f"{2.0**power:g}x", x=at, y=bottom + 18, text_anchor="middle", font_size=12)
    for index, (result, ratio) in enumerate(zip(results, ratios, strict=True)):
        top = _TOP + _ROW * index
        add("text", result.name, x=left - _GAP, y=top + 16, text_anchor="end")
        add("text", result.peers[0].name if result.peers else "no peer", x=right + 72, y=top + 16)
        if ratio:
            colour, (start, end) = _FASTER if ratio >= 1 else _SLOWER, sorted((x(1), x(ratio)))
            add("rect", x=start, y=top + 4, width=max(1, end - start), height=16, rx=2, fill=colour)
            add("text", f"{ratio:.2f}x", x=right + 60, y=top + 16, text_anchor="end", font_weight=600, fill=colour)
        if result.target:
            add("rect", x=x(result.target) - 1, y=top + 1, width=3, height=22)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode") + "\n"
