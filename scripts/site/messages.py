"""The reference of the protocol, from the comments in its files."""

import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto as File
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from scripts.site.markdown import plain, table


def reference(folder: Path) -> str:
    command = ["buf", "build", "--as-file-descriptor-set", "--output", "-", str(folder)]
    files = FileDescriptorSet.FromString(subprocess.check_output(command)).file
    ordered = sorted(files, key=lambda file: (not file.service, file.name))
    return "\n\n".join(part for file in ordered for part in _parts(file))


def _parts(file: File) -> Iterator[str]:
    comments = {tuple(it.path): plain(it.leading_comments) for it in file.source_code_info.location}
    yield f"## {Path(file.name).name}"
    # A comment's path has the field numbers of descriptor.proto, where all members are field 2.
    for kind, members, headings, row in (
        ("service", "method", ["RPC", "Messages"], _method),
        ("message_type", "field", ["Field", "Type"], _field),
        ("enum_type", "value", ["Value", "Number"], _value),
    ):
        number = File.DESCRIPTOR.fields_by_name[kind].number
        for index, item in enumerate(getattr(file, kind)):
            yield f"### {item.name} {{#{file.package}.{item.name}}}"
            yield comments[number, index]
            rows = (
                [f"`{member.name}`", row(item, member), comments[number, index, 2, at]]
                for at, member in enumerate(getattr(item, members))
            )
            yield table([*headings, "Meaning"], rows)


def _link(type_name: str) -> str:
    return f"[{type_name.rpartition('.')[2]}](#{type_name[1:]})"


def _method(_: Any, method: Any) -> str:
    request = "stream " * method.client_streaming + _link(method.input_type)
    return f"{request} →<br>{'stream ' * method.server_streaming}{_link(method.output_type)}"


def _value(_: Any, value: Any) -> str:
    return str(value.number)


def _type(field: Field) -> str:
    scalar = Field.Type.Name(field.type).removeprefix("TYPE_").lower()
    return _link(field.type_name) if field.type_name else scalar


def _field(message: Any, field: Field) -> str:
    for entry in message.nested_type:
        if entry.options.map_entry and field.type_name.endswith(f".{message.name}.{entry.name}"):
            return "map from {} to {}".format(*map(_type, entry.field))
    if field.proto3_optional:
        return f"optional {_type(field)}"
    if field.HasField("oneof_index"):
        return f"{_type(field)}, in oneof `{message.oneof_decl[field.oneof_index].name}`"
    return "repeated " * (field.label == Field.LABEL_REPEATED) + _type(field)
