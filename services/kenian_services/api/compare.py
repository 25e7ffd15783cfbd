"""Statistics for per-seed results that were made elsewhere. Nothing is stored."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from pydantic import Field
from starlette.requests import ClientDisconnect

from kenian.stats.headers import TableOptions
from kenian.stats.layout import MAX_TABLE_BYTES
from kenian.stats.table import compare_table, outline_table
from kenian.tables import TableError
from kenian_schemas.compare import CompareOptions, CompareResult, TableOutline
from kenian_services.api.problems import describe_content, describe_errors
from kenian_services.web import html
from kenian_services.web.illustration import build_illustrated_page
from kenian_services.web.report import draw_chart

router = APIRouter(tags=["compare"], responses=describe_errors(413))

_EXAMPLE = "seed,adamw,kenian\n0,3.1605,3.0479\n1,3.1043,3.0781\n2,3.1412,3.0739\n"
_CSV_BODY = {
    "requestBody": {
        "required": True,
        "content": {"text/csv": {"schema": {"type": "string"}, "example": _EXAMPLE}},
    }
}


class _PageOptions(CompareOptions):
    comparison: Annotated[int, Field(ge=1)] = 1


async def _read_table(request: Request) -> bytes:
    try:
        return await request.body()
    except ClientDisconnect:
        raise HTTPException(400, "the table was truncated") from None


TableBody = Annotated[bytes, Depends(_read_table)]


@contextmanager
def convert_table_errors() -> Iterator[None]:
    """Raise a `TableError` as a 422, with the option that would resolve it, if any."""
    try:
        yield
    except TableError as error:
        option = [error.setting] if error.setting in CompareOptions.model_fields else []
        field_error = {"type": "table", "loc": ["query", *option], "msg": str(error)}
        raise RequestValidationError([field_error]) from None


@router.post("/compare", max_body_size=MAX_TABLE_BYTES, openapi_extra=_CSV_BODY)
def compare_runs(table: TableBody, options: Annotated[CompareOptions, Query()]) -> CompareResult:
    """Compare the arms in a long or wide CSV table of per-seed results, paired by seed."""
    with convert_table_errors():
        comparison = compare_table(table, **options.model_dump(exclude={"comparison"}))
    return CompareResult.model_validate(comparison, from_attributes=True)


@router.post("/compare/outline", max_body_size=MAX_TABLE_BYTES, openapi_extra=_CSV_BODY)
def outline_runs(table: TableBody, options: Annotated[CompareOptions, Query()]) -> TableOutline:
    """List the table's columns, metrics and arms, which the options can select."""
    selections = options.model_dump(include=set(TableOptions.__annotations__))
    with convert_table_errors():
        return TableOutline(**outline_table(table, TableOptions(**selections)))


@router.post(
    "/compare/page",
    max_body_size=MAX_TABLE_BYTES,
    openapi_extra=_CSV_BODY,
    response_class=Response,
    responses=describe_content("text/html"),
)
def compare_runs_as_page(table: TableBody, options: Annotated[_PageOptions, Query()]) -> Response:
    """Return the comparison as the web view's HTML fragment, with figures."""
    page = build_illustrated_page(compare_runs(table, options))
    return HTMLResponse(
        html.render_fragment(page, min(options.comparison, len(page.findings)), draw_chart)
    )
