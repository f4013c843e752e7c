//! Events for the `tracing` crate, if that feature is on.

/// `log!(warn, "message", field = value, ...)`, where each value is shown by `Display`.
macro_rules! log {
    ($level:ident, $message:literal $(, $field:ident = $value:expr)* $(,)?) => {{
        #[cfg(feature = "tracing")]
        tracing::$level!(target: "hal", $($field = %$value,)* $message);
        #[cfg(not(feature = "tracing"))]
        if false {
            $(_ = &$value;)*
        }
    }};
}

pub(crate) use log;
