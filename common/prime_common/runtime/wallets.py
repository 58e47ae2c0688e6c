"""Key files as people have them: a V3 keystore, a hex key or a mnemonic. No error repeats any part of a secret."""

import getpass
import json
import os
import re
import secrets
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from prime_common.errors import PrimeError
from prime_common.protocol.signing import Key
from prime_common.runtime.config import decode_text
from prime_common.runtime.files import write_atomically

PASSWORD_VARIABLE = "PRIME_PASSWORD"

_MAX_FILE_BYTES = 64 * 1024
# Four times geth's standard scrypt cost, and ten times the usual PBKDF2 rounds.
_MAX_SCRYPT_WORK = 4 * 2**18 * 8
_MAX_PBKDF2_ROUNDS = 10_000_000
_MNEMONIC_LENGTHS = (12, 15, 18, 21, 24)
_FIRST_ACCOUNT = "m/44'/60'/0'/0/0"
_MAKE_ONE = "Pass the keystore file, or make one: prime-worker wallet new"

_KEY = re.compile(r"(?:0x)?([0-9a-f]{64})", re.IGNORECASE)
_ADDRESS = re.compile(r"(?:0x)?[0-9a-f]{40}", re.IGNORECASE)
_HEX = re.compile(r"(?:0x)?([0-9a-f]{24,})", re.IGNORECASE)
_LABELLED = re.compile(r"(?:export\s+|set\s+|\$env:)?([a-z][\w .-]*?)\s*[=:]\s*(.*)", re.IGNORECASE)
_SECRET_LABEL = re.compile(r"priv(ate)?key|secretkey|mnemonic|phrase|^(key|pk|secret|seed)$")
_WRAPPING = " \t\"'`\u2018\u2019\u201c\u201d;,"
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\x1a\x00"))


def load_wallet(path: Path | str, password_file: Path | str | None = None) -> Key:
    """A keystore's password comes from `password_file`, then PRIME_PASSWORD, then a prompt."""
    path, password_file = Path(path), None if password_file is None else Path(password_file)
    refuse_typed_secret(path)
    text = _read_text(path.expanduser(), f"the wallet {path}").translate(_INVISIBLE).strip()
    if not text:
        raise PrimeError(f"{path} is empty. {_MAKE_ONE}")
    if not text.startswith(("{", "[")) and '"ciphertext"' not in text:
        return _choose_key(path, _text_entries(text))
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        raise PrimeError(f"{path} looks like a keystore but is not valid JSON. Copy the original file again.") from None
    if isinstance(content, list) and len(content) == 1:
        content = content[0]
    if isinstance(content, dict) and any(name.lower() == "crypto" for name in content):
        return _open_keystore(path, _lower_names(content), password_file)
    return _choose_key(path, _json_entries(content))


def create_key_file(path: Path, password: str | None = None) -> Key:
    """Writes a new key with mode 0600, as hex or, given a password, as a keystore. Never overwrites."""
    refuse_typed_secret(path)
    key = Key(secrets.token_bytes(32))
    if password is None:
        content = f"0x{key.secret.hex()}"
    else:
        from eth_account import Account

        content = json.dumps(Account.encrypt(key.secret, password, kdf="scrypt"))
    try:
        write_atomically(path.expanduser(), f"{content}\n".encode(), mode=0o600, overwrite=False)
    except FileExistsError:
        raise PrimeError(f"{path} already exists, and a key file is never overwritten. Choose another name.") from None
    return key


def new_password(password_file: Path | None) -> str | None:
    """For new key files. None leaves them unencrypted."""
    password = given_password(password_file)
    if password == "":
        raise PrimeError("The password is empty. Put it on the file's first line, or give none for a plain key.")
    if password is None and sys.stdin.isatty():
        password = getpass.getpass("Password (empty for none): ")
        if password and getpass.getpass("The same again: ") != password:
            raise PrimeError("The passwords differ, so no wallet was made. Try again.")
    return password or None


def given_password(password_file: Path | None) -> str | None:
    """The first line of the file, or PRIME_PASSWORD. Spaces are part of a password."""
    if password_file is None:
        return os.environ.get(PASSWORD_VARIABLE)
    # The name stays out of errors, since people pass the password itself here.
    text = _read_text(password_file.expanduser(), "the file that --password-file names")
    return re.split(r"[\r\n]", text, maxsplit=1)[0]


def refuse_typed_secret(path: Path) -> None:
    """Catches a key, mnemonic or address given in place of a file name, before any message can repeat it."""
    if os.path.exists(path.expanduser()):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        return
    typed = str(path).strip(_WRAPPING)
    if _ADDRESS.fullmatch(typed):
        raise PrimeError(f"{typed} is an address, and a wallet file is needed. {_MAKE_ONE}")
    if _HEX.fullmatch(typed) or re.search(r"[0-9a-fA-F]{60}|ciphertext", typed) or len(typed.split()) >= 11:
        raise PrimeError(
            "That looks like a private key or a mnemonic, not a file name. Other users and your shell's history can "
            "see a command line: save the secret in a file, pass that file, and clear the history."
        )


def refuse_secret_arguments(arguments: Sequence[str]) -> None:
    """For a command that takes no hashes. Its parser would repeat a stray key, or the words of a mnemonic."""
    for argument in arguments:
        if _KEY.fullmatch(value := argument.rpartition("=")[2].strip(_WRAPPING)):
            refuse_typed_secret(Path(value))
    if words := re.search(r"(?: [a-z]{3,8}){12,}(?= )", f" {' '.join(arguments)} "):
        refuse_typed_secret(Path(words[0]))


def _read_text(path: Path, name: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise PrimeError(f"Cannot read {name}: {error.strerror}. Check the path.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise PrimeError(f"Cannot read {name}: it is larger than {_MAX_FILE_BYTES // 1024} KiB. Check the path.")
    # A password is too short for its code page to be detected. Keys are ASCII, so replacing a bad byte harms none.
    return decode_text(data, code_pages=["cp1252"], errors="replace")


def _text_entries(text: str) -> list[tuple[str, str]]:
    """(label, value) for each `LABEL=value` or `Label: value` line, and the other lines under an empty label."""
    entries, loose = [], []
    for line in text.splitlines():
        line = re.sub(r"(^|\s)(#|//).*", "", line).strip()
        labelled = _LABELLED.fullmatch(line)
        if labelled and labelled[2]:
            entries.append((labelled[1], labelled[2]))
        elif line and not labelled:
            loose.append(line)
    if any(_HEX.fullmatch(line.strip(_WRAPPING)) for line in loose):
        return entries + [("", line) for line in loose]
    return [*entries, ("", " ".join(loose))]


def _json_entries(content: Any) -> list[tuple[str, str]]:
    if isinstance(content, dict):
        return [(name, value) for name, value in content.items() if isinstance(value, str)]
    if isinstance(content, list) and all(isinstance(word, str) for word in content):
        return [("", " ".join(content))]
    return [("", content)] if isinstance(content, str) else []


def _choose_key(path: Path, entries: list[tuple[str, str]]) -> Key:
    """Any 32 bytes make a valid key, so a value under another label (an API key, a hash) is never taken for one."""
    values = [(re.sub(r"[^a-z]", "", label.lower()), value.strip().strip(_WRAPPING)) for label, value in entries]
    if any(value and re.search(r"passphrase|derivation|hdpath", label) for label, value in values):
        raise PrimeError(f"{path} names a passphrase or a derivation path. Export that account's private key instead.")
    candidates = [value for label, value in values if not label or _SECRET_LABEL.search(label)]
    keys = {key.address: key for value in candidates if (key := _parse_secret(path, value))}
    if len(keys) == 1:
        return keys.popitem()[1]
    if keys:
        raise PrimeError(f"{path} holds {len(keys)} different keys. Pass a file with only the one that you mean.")
    if any(_KEY.fullmatch(value) for _, value in values):
        raise PrimeError(f"{path} does not say which value is the private key. Put it on a line `PRIVATE_KEY=...`.")
    if any(_ADDRESS.fullmatch(value) for _, value in values):
        raise PrimeError(f"{path} holds an address, not a private key. {_MAKE_ONE}")
    for value in candidates:
        if digits := _HEX.fullmatch(value):
            raise PrimeError(f"{path} holds {len(digits[1])} hex digits, and a private key has 64. Copy it again.")
        if (count := len(_words(value))) >= 9:
            raise PrimeError(f"{path} holds {count} words, and a mnemonic has 12, 15, 18, 21 or 24. Copy it again.")
    raise PrimeError(f"{path} is not a keystore, a hex private key or a mnemonic. {_MAKE_ONE}")


def _words(value: str) -> list[str]:
    """Drops the numbers and commas of a written-down list."""
    return [word for word in re.split(r"[\s\d.,;:)\"']+", value.lower()) if word]


def _parse_secret(path: Path, value: str) -> Key | None:
    if digits := _KEY.fullmatch(value):
        return _make_key(path, bytes.fromhex(digits[1]))
    if _HEX.search(value) or len(words := _words(value)) not in _MNEMONIC_LENGTHS:
        return None
    from eth_account.hdaccount import key_from_seed, seed_from_mnemonic
    from eth_utils.exceptions import ValidationError

    try:
        seed = seed_from_mnemonic(" ".join(words), "")
    except (ValidationError, ValueError):
        raise PrimeError(f"The mnemonic in {path} is not valid: a word is misspelt or out of order.") from None
    return _make_key(path, key_from_seed(seed, _FIRST_ACCOUNT))


def _make_key(path: Path, secret: bytes) -> Key:
    try:
        return Key(secret)
    except ValueError:
        raise PrimeError(f"{path} holds a number that is not a valid private key. {_MAKE_ONE}") from None


def _lower_names(content: dict[str, Any]) -> dict[str, Any]:
    return {name.lower(): _lower_names(value) if isinstance(value, dict) else value for name, value in content.items()}


def _open_keystore(path: Path, keystore: dict[str, Any], password_file: Path | None) -> Key:
    damaged = PrimeError(f"{path} is a damaged keystore: a field is missing or wrong. Restore it from a backup.")
    if str(keystore.get("version")) not in ("3", "3.0"):
        raise PrimeError(f"{path} is not a version 3 keystore. Export the account again as one, or as a private key.")
    try:
        cipher, kdf, costs = (keystore["crypto"][name] for name in ("cipher", "kdf", "kdfparams"))
        costs.update({name: int(costs[name]) for name in ("n", "r", "p", "c", "dklen") if name in costs})
        if cipher != "aes-128-ctr" or kdf not in ("scrypt", "pbkdf2"):
            raise PrimeError(f"{path} is not encrypted with AES-128-CTR and scrypt or PBKDF2. Export it again.")
        work = costs["n"] * costs["r"] * costs["p"] if kdf == "scrypt" else costs["c"]
        if work > (_MAX_SCRYPT_WORK if kdf == "scrypt" else _MAX_PBKDF2_ROUNDS) or costs["dklen"] > 64:
            raise PrimeError(f"{path} would take too much time or memory to open. Export it with standard settings.")
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        raise damaged from None

    password = given_password(password_file)
    if password is None:
        if not sys.stdin.isatty():
            raise PrimeError(f"{path} is encrypted. Pass --password-file FILE, or set {PASSWORD_VARIABLE}.")
        password = getpass.getpass(f"Password for {path}: ")
    from eth_account import Account

    # `echo secret > file` leaves a space behind in cmd.exe.
    for attempt in dict.fromkeys((password, password.strip())):
        try:
            secret = Account.decrypt(keystore | {"version": 3}, attempt.encode(errors="surrogateescape"))  # type: ignore[arg-type]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            if "MAC mismatch" not in str(error):
                raise damaged from None
            continue
        key = _make_key(path, bytes(secret).rjust(32, b"\0"))
        # The MAC does not cover the IV, and a changed IV yields another, valid key.
        stated = str(keystore.get("address", "")).strip().lower()
        if _ADDRESS.fullmatch(stated) and int(stated, 16) and stated[-40:] != key.address[2:].lower():
            raise damaged
        return key
    raise PrimeError(f"The password for {path} is wrong. Check it and try again.")
