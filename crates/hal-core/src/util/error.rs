//! The one error type of every library in the workspace.

use std::borrow::Cow;
use std::sync::Arc;
use std::{fmt, io};

use super::name::Name;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a file is malformed, whatever the state of the device.
    InvalidArgument,
    /// A range, an index or a size is past its limit.
    OutOfRange,
    /// Nothing has that name: a device, kernel, global or file.
    NotFound,
    /// The object is in the wrong state, such as a buffer that is mapped or deallocated.
    FailedPrecondition,
    /// Memory or another resource ran out.
    ResourceExhausted,
    /// A wait timed out.
    DeadlineExceeded,
    /// The input was made for another version, format or architecture.
    Incompatible,
    /// This device or driver lacks the feature.
    Unsupported,
    /// A library, device or peer is missing.
    Unavailable,
    /// The submission was cancelled, or whatever could have signalled a semaphore was dropped first.
    Cancelled,
    /// A kernel, host call or collective gave up. The device is still usable.
    Aborted,
    /// The device faulted. All work on it fails from now on.
    DeviceLost,
    /// Reading or writing a file failed.
    Io,
    /// The driver failed in a way that has no better kind.
    Internal,
}

/// A kind to match on, a message, and where known the operation and the driver's own code.
///
/// Clones are cheap, since one failure reaches everything that depended on it.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    operation: Option<&'static str>,
    native: Option<(i64, Cow<'static, str>)>,
    /// What follows the code, such as who holds the memory. Errors that differ only in this are equal.
    note: Option<String>,
    /// The label of the buffer that it was found in, which failed work was to write. It still equals
    /// that work's error.
    found_in: Option<Name>,
    /// It is a device's one account of its fault, which reads the same whichever call met it.
    is_fault: bool,
}

impl Error {
    /// An error whose `message` names the cause, with the names and numbers involved.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details {
            kind,
            message: message.into(),
            operation: None,
            native: None,
            note: None,
            found_in: None,
            is_fault: false,
        }))
    }

    /// Another library's error as [`Aborted`](ErrorKind::Aborted), for host calls and native
    /// operations: `.map_err(Error::other)`.
    pub fn other(error: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Aborted, error.to_string())
    }

    /// Names the operation that failed, unless a more specific one is named already.
    #[must_use]
    pub fn with_operation(mut self, operation: &'static str) -> Self {
        if !self.0.is_fault {
            Arc::make_mut(&mut self.0).operation.get_or_insert(operation);
        }
        self
    }

    /// Changes the kind, where the caller knows better what the error means.
    #[must_use]
    pub fn with_kind(mut self, kind: ErrorKind) -> Self {
        Arc::make_mut(&mut self.0).kind = kind;
        self
    }

    /// Attaches the driver's error code and its name.
    #[must_use]
    pub fn with_native(mut self, code: i64, name: impl Into<Cow<'static, str>>) -> Self {
        Arc::make_mut(&mut self.0).native = Some((code, name.into()));
        self
    }

    /// Puts `context` and a colon before the message, unless that is the account of a device's fault.
    #[must_use]
    pub fn context(mut self, context: impl fmt::Display) -> Self {
        if !self.0.is_fault {
            let details = Arc::make_mut(&mut self.0);
            details.message = format!("{context}: {}", details.message);
        }
        self
    }

    /// The same error, as those get it who read the bytes of `buffer` that the failed work was to write.
    pub(crate) fn inherited(mut self, buffer: Name) -> Self {
        if !self.0.is_fault {
            Arc::make_mut(&mut self.0).found_in = Some(buffer);
        }
        self
    }

    /// Adds a `note` at the end, unless it has one.
    pub(crate) fn with_note(mut self, note: impl FnOnce() -> String) -> Self {
        if self.0.note.is_none() {
            Arc::make_mut(&mut self.0).note = Some(note());
        }
        self
    }

    /// Makes it the account of a fault, which no caller adds to: the driver's message, and then `story`.
    pub(crate) fn into_fault(mut self, story: String) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.message = format!("the device faulted: {}", details.message);
        (details.operation, details.note, details.is_fault) = (None, Some(story), true);
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The operation that failed, such as `dispatch` or the name of a driver function.
    pub fn operation(&self) -> Option<&'static str> {
        self.0.operation
    }

    /// The driver's error code and its name, if the driver reported this error.
    pub fn native(&self) -> Option<(i64, &str)> {
        self.0.native.as_ref().map(|(code, name)| (*code, &**name))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(operation) = self.operation() {
            write!(f, "{operation}: ")?;
        }
        f.write_str(&self.0.message)?;
        self.native().map_or(Ok(()), |(code, name)| write!(f, " ({name}, code {code})"))?;
        self.0.note.iter().try_for_each(|note| write!(f, "; {note}"))?;
        self.0.found_in.iter().try_for_each(|buffer| write!(f,
    "; that was earlier work, and the bytes of the buffer{buffer} that it was to write hold its \
     error until a fill, a copy, an upload or an `overwrite()` operand replaces them"
))
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        let key = |it: &Self| (it.kind(), it.operation());
        key(self) == key(other)
            && self.0.message == other.0.message
            && self.native() == other.native()
    }
}

impl Eq for Error {}

/// Reads like [`Display`](fmt::Display), because `main` and `unwrap` print this form.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let kind = match error.kind() {
            io::ErrorKind::NotFound => ErrorKind::NotFound,
            io::ErrorKind::UnexpectedEof => ErrorKind::OutOfRange,
            _ => ErrorKind::Io,
        };
        Self::new(kind, error.to_string())
    }
}

/// Makes an [`Error`] from the name of an [`ErrorKind`] and a format string.
///
/// ```
/// let error = hal_core::error!(NotFound, "no kernel named {:?}", "saxpy");
/// assert_eq!(error.kind(), hal_core::ErrorKind::NotFound);
/// ```
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, ::std::format!($($message)+))
    };
}

/// Returns an [`error!`] from the enclosing function unless a condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        if !$condition {
            return ::std::result::Result::Err($crate::error!($kind, $($message)+));
        }
    };
}
