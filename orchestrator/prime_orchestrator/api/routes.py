"""The read-only HTTP API and the dashboard's files. The OpenAPI document is made from these routes."""

import time
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request
from fastapi import Path as Segment
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from fastapi.staticfiles import StaticFiles
from pydantic import AfterValidator, BaseModel, Field
from starlette.exceptions import HTTPException

from prime_common.protocol.messages import Cause, Health
from prime_common.protocol.signing import checksum_address
from prime_contracts.deployment import Deployment
from prime_orchestrator.api.line import Line
from prime_orchestrator.api.reader import Reader, as_json
from prime_orchestrator.api.reports import pay, run
from prime_orchestrator.api.reports.addresses import AddressReport, address_report
from prime_orchestrator.api.reports.base import PAGE, Filter, Page
from prime_orchestrator.api.reports.cases import CaseReport, case_reports
from prime_orchestrator.api.reports.nodes import NodeOrder, NodeSummary, node_summaries
from prime_orchestrator.api.reports.pool import PoolReport, pool_report
from prime_orchestrator.api.reports.shares import OwnerShare, RunReport, run_report, run_reports, shares
from prime_orchestrator.api.reports.submissions import SubmissionReport, submission_report, submission_reports
from prime_orchestrator.api.reports.terms import TermsReport, terms_report
from prime_orchestrator.api.reports.validators import ValidatorReport, validator_reports
from prime_orchestrator.api.view import RunTerms, WriterView

_DASHBOARD = Path(__file__).parent / "dashboard"
_Endpoint = Callable[..., Awaitable[Response]]

AnyCaseAddress = Annotated[str, Field(pattern=r"^0x[0-9a-fA-F]{40}$"), AfterValidator(checksum_address)]
AnyCaseHash = Annotated[str, Field(pattern=r"^0x[0-9a-fA-F]{64}$"), AfterValidator(str.lower)]
Owner = Annotated[AnyCaseAddress | None, Query(description="Only this owner's.")]
Node = Annotated[AnyCaseAddress | None, Query(description="Only this node's.")]
Epoch = Annotated[int | None, Query(ge=1, lt=10**9, description="Only this epoch's.")]
Number = Annotated[int, Segment(ge=0, lt=10**9)]
Offset = Annotated[int, Query(ge=0, lt=10**9, description="Items to skip.")]
Limit = Annotated[int, Query(ge=1, le=PAGE, description="The most items to give.")]


class Error(BaseModel):
    detail: str


def make_api(
    terms: RunTerms,
    reader: Reader,
    health_line: Line[Health],
    status_line: Line[run.RunStatus],
    view_line: Line[WriterView],
) -> FastAPI:
    app = FastAPI(
        title="prime-swarm orchestrator",
        description="Read-only. Amounts are decimal strings of base units, and times are Unix seconds.",
        version=version("prime-swarm"),
        docs_url=None,  # both pages load scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={RequestValidationError: _bad_request},
    )
    answer, view = reader.answer, view_line.ask

    async def ask_health() -> Health:
        try:
            return await health_line.ask()
        except HTTPException as silence:
            advice = "Its process is frozen or overloaded. Read its log, and restart it if this lasts."
            cause = Cause(code="orchestrator-silent", stops=True, text=silence.detail, advice=advice)
            summary = "The state of the run is unknown."
            return Health(state="unknown", summary=summary, causes=(cause,), ready=False, time=time.time())

    def route(path: str, model: Any) -> Callable[[_Endpoint], _Endpoint]:
        errors = {"model": Error, "description": "400: a bad parameter. 404: no such thing. 503: ask again later."}
        return app.get(path, response_model=model, responses={"default": errors})

    @app.get("/healthz", response_class=PlainTextResponse)
    async def health() -> str:
        """200 while the orchestrator lives, and is not frozen."""
        await health_line.ask()
        return "ok"

    @app.get("/readyz", response_class=PlainTextResponse, responses={503: {"description": "Not ready."}})
    async def readiness() -> Response:
        """200 while the orchestrator can read its database and the chain, and no duty keeps failing."""
        if (found := await ask_health()).ready:
            return PlainTextResponse("ok")
        return PlainTextResponse("\n".join(cause.text for cause in found.causes), status_code=503)

    @route("/v1/health", Health)
    async def run_health() -> Response:
        """Whether the run is moving, and if not, why. It is answered even when the database cannot be read."""
        return as_json(await ask_health())

    @route("/v1/status", run.RunStatus)
    async def status() -> Response:
        """How far the run is, and what waits."""
        return as_json(await status_line.ask())

    @route("/v1/pool", PoolReport)
    async def pool() -> Response:
        """The pool's terms, members and money."""
        return await answer(pool_report, await view())

    @route("/v1/terms", TermsReport)
    async def pool_terms() -> Response:
        """What a node earns, needs and risks in this pool. It needs no database."""
        return as_json(terms_report(await view()))

    @route("/deployment.json", Deployment)
    async def deployment() -> Response:
        """The file for `--deployment`, without the operator's own RPC URLs."""
        return Response(terms.deployment.model_dump_json(indent=2, exclude_none=True), media_type="application/json")

    @route("/v1/runs", list[RunReport])
    async def list_runs(offset: Offset = 0, limit: Limit = PAGE) -> Response:
        """The pool's runs, newest first."""
        return await answer(run_reports, await view(), Page(offset, limit))

    @route("/v1/runs/{run}", RunReport)
    async def one_run(run: Number) -> Response:
        """One run, with its outcome on chain once it is finished."""
        return await answer(run_report, await view(), run)

    @route("/v1/shares", list[OwnerShare])
    async def list_shares(
        run: Annotated[int | None, Query(ge=1, lt=10**9, description="Only this run's.")] = None,
        owner: Owner = None,
        offset: Offset = 0,
        limit: Limit = PAGE,
    ) -> Response:
        """A run's shares, largest first: by default the current run's. With `owner`, its own, newest run first."""
        return await answer(shares, run, owner, Page(offset, limit))

    @route("/v1/steps", list[run.StepReport])
    async def steps(offset: Offset = 0, limit: Limit = PAGE) -> Response:
        """Steps whose weights are published, from step `offset` + 1 on. A restore may have lost some."""
        return await answer(run.step_reports, Page(offset, limit))

    @route("/v1/curve", list[run.CurvePoint])
    async def curve() -> Response:
        """The whole run in at most 200 points. Each is the mean of the same number of steps, except the last."""
        return await answer(run.curve, terms)

    @route("/v1/nodes", list[NodeSummary])
    async def nodes(
        owner: Owner = None,
        node: Node = None,
        unconnected: Annotated[bool, Query(description="Then also those that staked and never connected.")] = False,
        sort: Annotated[NodeOrder, Query(description="A leading minus puts the largest first.")] = "first_seen",
        offset: Offset = 0,
        limit: Limit = PAGE,
    ) -> Response:
        """Nodes that have ever connected."""
        return await answer(node_summaries, await view(), Filter(owner, node), sort, Page(offset, limit), unconnected)

    @route("/v1/validators", list[ValidatorReport])
    async def validators(offset: Offset = 0, limit: Limit = PAGE) -> Response:
        """Validators that the pool has ever admitted, oldest first."""
        return await answer(validator_reports, await view(), Page(offset, limit))

    @route("/v1/reasons", list[run.ReasonCount])
    async def reasons() -> Response:
        """How many submissions ended in each outcome, for each reason. The most frequent comes first."""
        return await answer(run.reason_counts)

    @route("/v1/cases", list[CaseReport])
    async def list_cases(
        owner: Owner = None,
        node: Node = None,
        accuser: Annotated[AnyCaseAddress | None, Query(description="Only those that this validator backs.")] = None,
        closed: Annotated[bool | None, Query(description="Only those that have ended, or have not.")] = None,
        offset: Offset = 0,
        limit: Limit = PAGE,
    ) -> Response:
        """The pool's cases on chain, whoever opened them, newest first."""
        return as_json(case_reports(await view(), Filter(owner, node), Page(offset, limit), accuser, closed))

    @route("/v1/epochs", list[pay.EpochReport])
    async def epochs(offset: Offset = 0, limit: Limit = PAGE) -> Response:
        """Settlements, newest first."""
        return await answer(pay.epoch_reports, Page(offset, limit))

    @route("/v1/epochs/{epoch}", pay.EpochReport)
    async def epoch(epoch: Number) -> Response:
        """One settlement."""
        return await answer(pay.epoch_report, epoch)

    @route("/v1/payments", list[pay.Payment])
    async def payments(owner: Owner = None, epoch: Epoch = None, offset: Offset = 0, limit: Limit = PAGE) -> Response:
        """What each epoch added to each owner's pay, newest first. It needs `owner`, `epoch` or both."""
        if not (owner or epoch):
            raise HTTPException(400, "Give owner, epoch or both.")
        return await answer(pay.payments, Filter(owner, epoch=epoch), Page(offset, limit))

    @route("/v1/submissions", list[SubmissionReport])
    async def submissions(
        owner: Owner = None,
        node: Node = None,
        epoch: Epoch = None,
        before: Annotated[AnyCaseHash | None, Query(description="The last hash of the previous page.")] = None,
        limit: Limit = PAGE,
    ) -> Response:
        """Submissions, newest first. With `owner` and `epoch`, they are the ones behind that payment."""
        if (owner and node) or (epoch and not owner):
            raise HTTPException(400, "Filter by node, by owner, or by owner and epoch.")
        return await answer(submission_reports, Filter(owner, node, epoch), before, limit)

    @route("/v1/submissions/{hash}", SubmissionReport)
    async def submission(hash: Annotated[AnyCaseHash, Segment()]) -> Response:
        """One submission."""
        return await answer(submission_report, hash)

    @route("/v1/addresses/{address}", AddressReport)
    async def address(address: Annotated[AnyCaseAddress, Segment()]) -> Response:
        """An owner, a node or a validator of this pool."""
        return await answer(address_report, await view(), address)

    app.mount("/dashboard", StaticFiles(directory=_DASHBOARD))
    page = (_DASHBOARD / "index.html").read_bytes()

    @app.get("/", include_in_schema=False)
    async def dashboard() -> Response:
        return Response(page, media_type="text/html")

    return app


async def _bad_request(_: Request, error: RequestValidationError) -> Response:
    """The value is not echoed: it may be a private key, pasted by mistake."""
    fault = error.errors()[0]
    return JSONResponse({"detail": f"{fault['loc'][1]}: {fault['msg']}."}, 400)
