"""Compile LaTeX, and read the text of a PDF with its positions."""

import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest


def require_programs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {programs}")


def compile_latex(source, directory):
    """Run pdfLaTeX on `source` in `directory`, require that everything fits, and return the PDF."""
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "-jobname=output", source]
    process = subprocess.run(command, cwd=directory, capture_output=True, stdin=subprocess.DEVNULL)
    log = process.stdout.decode(errors="replace")
    assert process.returncode == 0, log
    assert not re.findall("Overfull.*|.*too large.*", log)
    return directory / "output.pdf"


def read_pdf_pages(path):
    """Yield each page's width, height, and (text, left, top, right, bottom) of each line."""
    layout = subprocess.check_output(["pdftotext", "-bbox-layout", path, "-"])
    for page in ElementTree.fromstring(layout).findall(".//{*}page"):
        lines = [
            (" ".join(word.text for word in line), *map(float, line.attrib.values()))
            for line in page.findall(".//{*}line")
        ]
        yield float(page.get("width")), float(page.get("height")), lines
