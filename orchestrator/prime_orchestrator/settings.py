"""The `[orchestrator]` section."""

import math
from ipaddress import IPv4Network
from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, SecretStr, field_validator

from prime_common.errors import PrimeError
from prime_common.protocol.base import Address
from prime_common.protocol.filtering import DEFAULT_GIVE_UP_FACTOR, GiveUpFactor
from prime_common.protocol.signing import checksum_address
from prime_common.runtime.config import ConfigPath, Settings
from prime_common.shardcast.fetching.transfer import parse_url
from prime_contracts.rpc.urls import public_part

Port = Annotated[int, Field(ge=0, le=65535)]


class OrchestratorSettings(Settings):
    listen: str = "/ip4/0.0.0.0/tcp/4001"
    admin_listen: str = "/ip4/127.0.0.1/tcp/4002"
    admin: Annotated[Address, AfterValidator(checksum_address)] | None = None  # may give orders besides the operator
    api_host: str = "127.0.0.1"
    api_port: Port = 8000
    tls_cert: ConfigPath | None = None  # with both, the API serves HTTPS
    tls_key: ConfigPath | None = None
    origin_host: str = "127.0.0.1"
    origin_port: Port = 8001
    trainer_url: str | None = None  # where a trainer with a folder of its own serves its weights
    island_network: IPv4Network | None = None  # the addresses from which islands may serve theirs
    database_url: SecretStr | None = None  # SQLite in the run's folder if unset

    min_nodes: PositiveInt = 1  # the first lease waits for this many
    lease_seconds: PositiveInt = 1800
    silence_seconds: PositiveFloat = 30  # then a silent node's work also goes to others; longer in a large pool
    check_seconds: PositiveFloat = 600  # after this long, a check with no verdict goes to another validator
    poll_seconds: PositiveFloat = 1  # how soon an idle peer asks again; longer when there are many
    chain_seconds: PositiveFloat = 5  # how often the chain is read
    audit_share: Annotated[float, Field(ge=0, le=1)] = 0.05  # of submissions, checked by a second validator
    spot_check_share: Annotated[float, Field(gt=0, le=1)] = 0.05  # of the completions of a group that is not trained on
    spot_check_trained: bool = False  # sample the trained groups of nodes with a record too
    give_up_factor: GiveUpFactor = DEFAULT_GIVE_UP_FACTOR
    episode_threads: Annotated[int, Field(ge=1, le=1024)] = 16  # groups that the environment answers at once
    epoch_seconds: PositiveFloat = 3600
    accusation_delay_seconds: NonNegativeFloat = 300  # time for the breaker to see whether others fail too
    keep_versions: PositiveInt = 5
    keep_payload_seconds: PositiveFloat = 14 * 86400
    webhook_urls: Annotated[tuple[SecretStr, ...], Field(max_length=8)] = ()
    stall_seconds: PositiveFloat = 3600  # this long without a new policy version is announced as a stall

    @property
    def trainer_is_apart(self) -> bool:
        return bool(self.trainer_url or self.island_network)

    def spot_check_completions(self, group_size: int) -> int:
        return math.ceil(self.spot_check_share * group_size)

    @field_validator("trainer_url")
    @classmethod
    def _check_trainer_url(cls, url: str | None) -> str | None:
        try:
            return url and parse_url(url).geturl()
        except PrimeError:
            raise ValueError("it must look like http://HOST:PORT, with no password or query") from None

    @field_validator("webhook_urls", mode="before")
    @classmethod
    def _split(cls, urls: object) -> object:
        """A variable may hold one URL, or several with spaces between."""
        return urls.split() if isinstance(urls, str) else urls

    @field_validator("webhook_urls")
    @classmethod
    def _check(cls, urls: tuple[SecretStr, ...]) -> tuple[SecretStr, ...]:
        for number, url in enumerate(urls, 1):
            try:
                public_part(url.get_secret_value())
            except PrimeError:
                raise ValueError(f"URL {number} must look like https://HOST/PATH") from None
        return urls
