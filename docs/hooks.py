"""What MkDocs adds to the pages of this folder: the API reference, and the files that they link to.

The source is read and never imported, so the build needs neither torch nor the extension.
"""

import json
import logging
import re
import textwrap
from pathlib import Path

import griffe
from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
LINK = re.compile(r"(?<=\]\()\.\./[^)#\s]+")
log = logging.getLogger("mkdocs.hooks")


class Markdown(griffe.Extension):
    """Makes Markdown of the docstrings' literal blocks and doctests, and docstrings of ``#:`` comments."""

    def on_attribute_instance(self, *, attr, agent, **_):
        lines, first = attr.lines_collection[agent.filepath], attr.lineno - 1
        while lines[first - 1].lstrip().startswith("#:"):
            first -= 1
        if comment := [line.lstrip().removeprefix("#: ") for line in lines[first : attr.lineno - 1]]:
            attr.docstring = griffe.Docstring("\n".join(comment), lineno=first + 1, parent=attr)

    def on_class_members(self, *, cls, **_):
        """Drops what only ``__init__`` sets, unless it is described. Its value there would only mislead."""
        if init := cls.members.get("__init__"):
            for name, attr in list(cls.members.items()):
                if not attr.is_alias and not attr.docstring and init.lineno < attr.lineno <= init.endlineno:
                    cls.del_member(name)

    def on_object(self, *, obj, **_):
        if obj.docstring:
            text = re.sub(r"::\n\n((?: +.*\n?)+|(?:.+\n?)+)", _fenced, obj.docstring.value)
            obj.docstring.value = re.sub(r"(?m)^>>> (?:.+\n?)+", "```pycon\n\\g<0>\n```\n", text)


def _fenced(match):
    return f":\n\n```text\n{textwrap.dedent(match[1]).rstrip()}\n```\n"


def public_modules(module):
    """Those with no leading underscore in their path, and ``rlrs._utils``."""
    yield module
    for name, member in sorted(module.members.items()):
        if not member.is_alias and member.is_module and (name[0] != "_" or member.path == "rlrs._utils"):
            yield from public_modules(member)


def origin(member):
    """Where a name is defined, or else the path by which it comes from another package."""
    try:
        return member.final_target.path if member.is_alias else member.path
    except griffe.AliasResolutionError as error:
        return error.alias.target_path


def homes(modules):
    """For each public thing's origin, the shortest path that exports it."""
    found = {}
    for module in sorted(modules, key=lambda module: module.path.count(".")):
        for name in map(str, module.exports):
            found.setdefault(origin(module[name]), f"{module.path}.{name}")
    return found


def entry(member, home):
    """A class shows what it has from private bases, and links to its public ones."""
    options = {}
    if member.is_class:
        shown = {
            base.path for public in member.mro() if public.path in home for base in [public, *public.mro()]
        }
        names = [name for base in member.mro() if base.path not in shown for name in base.members]
        options["inherited_members"] = [name for name in names if name[0] != "_" or name == "__init__"]
    return f"::: {member.path}\n    options: {json.dumps(options)}"


def check_arguments(member):
    """Warns of an argument that is described and not taken."""
    taken = {parameter.name: parameter.kind for parameter in member.parameters}
    if not member.docstring or griffe.ParameterKind.var_keyword in taken.values():
        return
    for section in member.docstring.parsed:
        if section.kind is griffe.DocstringSectionKind.parameters:
            for name in {name for each in section.value for name in re.findall(r"\w+", each.name)} - {*taken}:
                log.warning("%s describes the argument %r, which it does not take.", member.path, name)


def api_page(module, home):
    """Describes the names whose home is here. The strict build fails if a link to another finds no entry."""
    entries, links = [], []
    for name in sorted(map(str, module.exports)):
        member = module[name]
        source = origin(member)
        if not source.startswith("rlrs."):
            links.append(f"`{name}` (from `{source.partition('.')[0]}`)")
        elif member.is_module:
            links.append(f"[`{name}`]({source}.md)")
        else:
            links.append(f"[`{name}`][{home[source]}]")
            if home[source] == member.path:
                entries.append(entry(member, home))
                if not member.is_attribute:
                    check_arguments(member)
    about = module.docstring.value if module.docstring else ""
    return "\n\n".join([f"# {module.path}", about, ", ".join(links), *entries])


def outside(link, page):
    """The path in the repository of what a link names, if that is a file outside this folder."""
    file = (DOCS / page.src_uri).parent.joinpath(link).resolve()
    return file.relative_to(ROOT) if file.is_file() and not file.is_relative_to(DOCS) else None


def on_files(files, config):
    linked = {
        outside(link, page)
        for page in files.documentation_pages()
        for link in LINK.findall(page.content_string)
    }
    pages = {
        f"source/{path}.md": f"# {path}\n\n````{path.suffix[1:]}\n{(ROOT / path).read_text()}````\n"
        for path in linked - {None}
    }

    handler = config.plugins["mkdocstrings"].get_handler("python")
    modules = [m for m in public_modules(handler.collect("rlrs", handler.get_options({}))) if m.exports]
    home = homes(modules)
    pages |= {f"api/{module.path}.md": api_page(module, home) for module in modules}
    described = [module for module in modules if "\n::: " in pages[f"api/{module.path}.md"]]
    config.nav[-1]["API reference"][1:] = [f"api/{module.path}.md" for module in described]
    files.get_file_from_path("api.md").content_string += "".join(
        f"\n- [`{module.path}`](api/{module.path}.md)" for module in modules
    )

    for path, text in pages.items():
        files.append(File.generated(config, path, content=text))


def on_page_markdown(markdown, page, **_):
    def to_copy(match):
        path = outside(match[0], page.file)
        return f"{'../' * page.file.src_uri.count('/')}source/{path}.md" if path else match[0]

    # GitHub's tables need a bar in code to be escaped, and those of MkDocs would show the backslash.
    markdown = re.sub(r"`[^`\n]*`", lambda code: code[0].replace("\\|", "|"), markdown)
    return LINK.sub(to_copy, markdown)
