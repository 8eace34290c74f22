"""The handlers of commands that change signatures, imported settings and pairings."""

import dataclasses
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from ipaddress import IPv4Address
from pathlib import Path

from msgspec.structs import asdict, replace

from ...config.files import write_atomically
from ...config.loading import dump_settings, load_settings, read_default_settings_text
from ...config.paths import Home
from ...config.settings import ModelSettings, PhoneSettings, Settings
from ...models.core import registry
from ...models.core.errors import StillmeError
from ...models.core.modality import Modality
from ...models.scoring.embedding import sum_window_counts
from ...models.spoken_handwriting.challenge import read_fusion
from ..engine.signature import Profile, Signature
from ..store.installation import Installation
from ..store.signature_format import decode_signature
from ..store.signatures import SignatureStore
from .commands import ForgetProfile, Import, Pair, Rollback, SignatureCommand, StoreSignatures, Unpair


def change_signatures(command: SignatureCommand, home: Home) -> object:
    store = SignatureStore(home)
    match command:
        case Rollback(modality, enrollment):
            names = (modality,) if modality else registry.MODALITIES
            return _restore_replaced(store, names) if enrollment else _remove_adapted_windows(store, names)
        case ForgetProfile(modality, number):
            _forget_profile(store, modality, number)
        case StoreSignatures(signatures, adds):
            store_enrollment(store, _decode_signatures(signatures), adds=adds)
        case Import(signatures, settings_text, should_replace):
            for name in registry.MODALITIES:
                if name in signatures and store.is_enrolled(name) and not should_replace:
                    raise StillmeError(
                        f"there is a {name} signature here already; add --replace to overwrite it"
                    )
            store_enrollment(store, _decode_signatures(signatures), adds=False)
            return _import_settings(home, settings_text)
    return None


def store_enrollment(store: SignatureStore, signatures: Sequence[Signature], *, adds: bool) -> None:
    """Stores the signatures. With `adds`, adds their profiles to the stored signatures instead."""
    store.save_enrollment(
        [_merge_with_stored(store, signature) if adds else signature for signature in signatures]
    )


def change_pairing(
    command: Pair | Unpair, home: Home, settings: Settings, enabled_sensors: Collection[str]
) -> dict[str, object] | None:
    """For a new phone, returns the settings for its app."""
    from ...collectors.phone import pairing
    from ...collectors.phone.invitation import create_invitation

    if isinstance(command, Unpair):
        pairing.unpair_phone(home, command.phone.lower())
        return None
    if "gait" not in enabled_sensors:
        raise StillmeError("this needs the gait sensor; turn it on first")
    try:
        listener = pairing.Listener(str(IPv4Address(command.address)), command.port, command.tls)
    except ValueError:
        raise StillmeError(f"{command.address!r} is not an IPv4 address") from None
    invitation = create_invitation(settings, home, command.phone.lower(), listener)
    return dataclasses.asdict(invitation) | {"url": invitation.url, "advice": invitation.advice}


def _decode_signatures(encoded: Mapping[str, bytes]) -> list[Signature]:
    try:
        return [decode_signature(name, data, Path(f"the {name} signature")) for name, data in encoded.items()]
    except ValueError as error:
        raise StillmeError(f"a signature is damaged: {error}") from None


def _merge_with_stored(store: SignatureStore, addition: Signature) -> Signature:
    stored = store.load_enrolled((addition.modality.name,))
    signature = stored[0] if stored else Signature(addition.modality, addition.model, progress=1)
    if signature.model.bundle != addition.model.bundle:
        raise StillmeError("the signature's model changed meanwhile, so nothing was added")
    for profile in addition.profiles:
        signature.enroll(profile.enrolled_embeddings)
    return signature


def _forget_profile(store: SignatureStore, name: str, number: int) -> None:
    signatures = store.load_enrolled((name,))
    profiles = signatures[0].profiles if signatures else ()
    remaining = tuple(profile for profile in profiles if profile.number != number)
    if len(remaining) == len(profiles):
        raise StillmeError(f"there is no {name} profile {number}; `stillme profiles` lists them")
    if not remaining:
        raise StillmeError(f"that is the only {name} profile; `stillme forget {name}` deletes it")
    store.save_signature(dataclasses.replace(signatures[0], profiles=remaining))


def _restore_replaced(store: SignatureStore, names: Sequence[str]) -> list[dict[str, object]]:
    """Returns the size of each restored signature."""
    if not (signatures := store.restore_replaced(names)):
        raise StillmeError("there is nothing to restore: no enrollment has replaced a signature")
    return [_describe_size(signature.modality, signature.window_count) for signature in signatures]


def _remove_adapted_windows(store: SignatureStore, names: tuple[str, ...]) -> list[dict[str, object]]:
    """Returns how much was removed from each signature."""
    if not (signatures := store.load_enrolled(names)):
        raise StillmeError("there is no signature to roll back")
    sizes = []
    for signature in signatures:
        # A long-term window may also still be a recent one.
        unique_windows = {
            (window.vector.tobytes(), window.window_count): window
            for profile in signature.profiles
            for window in profile.long_term_embeddings + profile.recent_embeddings
        }
        signature.profiles = tuple(
            Profile(profile.number, profile.enrolled_embeddings) for profile in signature.profiles
        )
        store.save_signature(signature)
        sizes.append(_describe_size(signature.modality, sum_window_counts(list(unique_windows.values()))))
    return sizes


def _describe_size(modality: Modality, window_count: float) -> dict[str, object]:
    return {"modality": modality.name, "amount": modality.count_units(window_count), "unit": modality.unit}


def _import_settings(home: Home, text: bytes | None) -> list[str]:
    """Returns notes for the user. Settings that are not applied in full are saved beside the file."""
    path = home.settings_file
    current_text = path.read_bytes() if path.exists() else None
    if text is None or text == current_text:
        return []
    copy_path = path.with_name("imported-config.yaml")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(copy_path, text)
    if current_text not in (None, read_default_settings_text().encode()):
        return [f"Your settings here were kept; the imported ones are in {copy_path}."]
    try:
        imported = load_settings(copy_path)
    except StillmeError as error:
        return [f"The imported settings were not applied: {error}"]
    model_paths = asdict(imported.models).items()
    usable_paths = {
        name: file for name, file in model_paths if file and _can_load_model(home, imported, name)
    }
    sanitized = replace(
        imported,
        actions=replace(imported.actions, hooks=()),
        outputs=(),
        phone=PhoneSettings() if imported.phone.broker else imported.phone,
        models=ModelSettings(**usable_paths),
    )
    if sanitized == imported:
        copy_path.replace(path)
        return []
    write_atomically(path, dump_settings(sanitized).encode())
    heading = f"These settings were left out. To use them, copy them from {copy_path} to {path}:"
    return [heading, *(f"  {line}" for line in _describe_omissions(imported, sanitized))]


def _can_load_model(home: Home, settings: Settings, name: str) -> bool:
    installation = Installation(home, settings)
    try:
        if name == registry.CHALLENGE:
            read_fusion(installation.get_custom_model_path(name))
        else:
            installation.load_model(name)
    except StillmeError, OSError:
        return False
    return True


def _describe_omissions(imported: Settings, sanitized: Settings) -> Iterator[str]:
    for hook in imported.actions.hooks:
        yield f"a hook that runs {shlex.join(hook.command)}"
    for output in imported.outputs:
        addresses = (getattr(output, name, None) for name in ("url", "host", "broker", "path", "address"))
        destination = next((f" to {address}" for address in addresses if isinstance(address, str)), "")
        yield f"the {output.type} output {output.label}{destination}"
    if imported.phone.broker:
        yield f"the phone's broker {imported.phone.broker}"
    for name, file in asdict(imported.models).items():
        if file != getattr(sanitized.models, name):
            yield f"the {name} model {file}, which is missing or unusable here"
