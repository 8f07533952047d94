"""What obstore's errors mean. It tells most of that only in their text."""

import errno
import re

from obstore import exceptions

from anyshard.storage.base import TransientError

_DENIED = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError)
_CHANGED = (exceptions.PreconditionError, exceptions.AlreadyExistsError)
_CAUSE = re.compile(r'(?<=message: ")[^"]+|(?<=error: ")[^"]+|InvalidCertificate')

# Faults that pass, but that obstore never retries.
_NEVER_RETRIED = re.compile(
    r"<Code>(RequestTimeout|IncompleteBody|NoSuchUpload)<|response body|invalid multipart response"
    r"|status code: 409 (?!.*BlobAlreadyExists)"
)
# Faults that it retries, unless the client is told not to, or the request might not be repeatable.
_PASSING = re.compile(r"status code: (5\d\d|408|429)|error response:|HTTP error: (?!builder)")
_RETRIED = re.compile(r"after \d+ retries")
_REFUSED = re.compile("status code: 40[13]|<Code>ExpiredToken<")  # a listing's errors have no class
_UNSUPPORTED = re.compile(r"status code: 501|<Code>NotImplemented<")
_BARE_400 = r"status code: 400 Bad Request:?$"  # the answer to a HEAD has no body
_EXPIRED = re.compile(rf"<Code>(ExpiredToken|InvalidToken|TokenRefreshRequired)<|{_BARE_400}")
_WRONG_REGION = re.compile(
    "redirect without LOCATION|status code: 30[17]|AuthorizationHeaderMalformed"
    f"|IllegalLocationConstraint|{_BARE_400}"
)


def is_from_obstore(error: BaseException) -> bool:
    known = (exceptions.BaseError, FileNotFoundError, ValueError, NotImplementedError)
    return isinstance(error, known) or _is_panic(error)


def _is_panic(error: BaseException) -> bool:
    return type(error).__name__ == "PanicException"  # no `Exception`, and it cannot be imported


def translate(error: BaseException, url: str, absent: bool) -> OSError:
    """The `OSError` for one of obstore's errors. `absent` says that the key may be missing."""
    summary, _, detail = str(error).partition("Debug source:")
    text = " ".join(summary.split())[:600]
    timed_out = "HTTP error" in text and "TimedOut" in detail
    if "HTTP error" in text:  # why the connection failed is only in the detail
        if causes := ["timed out"] if timed_out else _CAUSE.findall(detail):
            text += f": {causes[-1]}"
    if _is_panic(error):
        return OSError(errno.EINVAL, f"check the store's variables for typos: {text}", url)
    if isinstance(error, FileNotFoundError | exceptions.NotFoundError):
        if absent and "NoSuchBucket" not in text and "ContainerNotFound" not in text:
            return FileNotFoundError(errno.ENOENT, "no such object", url)
    if isinstance(error, _DENIED) or _REFUSED.search(text):
        return PermissionError(errno.EACCES, f"check the credentials: {text}", url)
    if isinstance(error, NotImplementedError) or _UNSUPPORTED.search(text):
        return OSError(errno.ENOTSUP, text, url)
    if _NEVER_RETRIED.search(text) or (_PASSING.search(text) and not _RETRIED.search(text)):
        return TransientError(errno.ETIMEDOUT if timed_out else errno.EIO, text, url)
    if isinstance(error, _CHANGED):
        return OSError(errno.ESTALE, f"it was changed meanwhile: {text}", url)
    return OSError(errno.EIO, text, url)


def may_have_expired(failure: OSError) -> bool:
    """Whether other credentials of the same identity might be accepted."""
    text = failure.strerror or ""
    if isinstance(failure, PermissionError):
        return "<Code>AccessDenied<" not in text  # the server knows who we are
    return _EXPIRED.search(text) is not None


def may_be_another_region(failure: OSError) -> bool:
    return _WRONG_REGION.search(failure.strerror or "") is not None
