"""Loaded into Meshroom's window, it keeps the file WINDOW_PROBE up to date with each visible text and its place."""

import json
import os
import sys
from pathlib import Path


def _texts(item):
    if item.isVisible():
        if isinstance(text := item.property("text"), str) and text:
            middle = item.mapToGlobal(item.width() / 2, item.height() / 2)
            yield text, round(middle.x()), round(middle.y())
        for child in item.childItems():
            yield from _texts(child)


def _write():
    windows = (window for window in QGuiApplication.allWindows() if isinstance(window, QQuickWindow))
    texts = [text for window in windows for text in _texts(window.contentItem())]
    Path(f"{os.environ['WINDOW_PROBE']}.new").write_text(json.dumps(texts))
    os.replace(f"{os.environ['WINDOW_PROBE']}.new", os.environ["WINDOW_PROBE"])


if "PySide6.QtWidgets" in sys.modules:
    from PySide6.QtCore import QTimer
    from PySide6.QtGui import QGuiApplication
    from PySide6.QtQuick import QQuickWindow

    _timer = QTimer(QGuiApplication.instance())
    _timer.timeout.connect(_write)
    _timer.start(500)
