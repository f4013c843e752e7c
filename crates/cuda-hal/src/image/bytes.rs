//! Bounds-checked reading of little-endian binaries.

use bytemuck::AnyBitPattern;
use hal_core::{Result, error};

/// The `len` bytes at `offset`, which the file says hold `what`.
pub(super) fn range<'a>(bytes: &'a [u8], offset: u64, len: u64, what: &str) -> Result<&'a [u8]> {
    let get = || bytes.get(usize::try_from(offset).ok()?..)?.get(..usize::try_from(len).ok()?);
    get().ok_or_else(|| {
        error!(
            InvalidArgument,
            "truncated or corrupt: {what} takes {len} bytes at offset {offset} of {}",
            bytes.len()
        )
    })
}

/// The numbers at the start of `bytes`. CUDA runs only on little-endian hosts.
pub(super) fn first<T: AnyBitPattern>(bytes: &[u8], what: &str) -> Result<T> {
    range(bytes, 0, size_of::<T>() as u64, what).map(bytemuck::pod_read_unaligned)
}

/// Declares a header or table row whose fields follow each other with no padding.
macro_rules! record {
    ($(#[$doc:meta])* struct $name:ident { $($field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        struct $name {
            $($field: $type,)*
        }

        impl $name {
            const LEN: usize = 0 $(+ size_of::<$type>())*;

            /// The one at the start of `bytes`.
            fn read(bytes: &[u8], what: &str) -> hal_core::Result<Self> {
                let mut rest = super::bytes::range(bytes, 0, Self::LEN as u64, what)?;
                let mut take = |len| rest.split_off(..len).expect("`LEN` counts every field");
                Ok(Self { $($field: bytemuck::pod_read_unaligned(take(size_of::<$type>())),)* })
            }

            #[allow(dead_code, reason = "most records are only read")]
            fn to_bytes(&self) -> Vec<u8> {
                [$(bytemuck::bytes_of(&self.$field)),*].concat()
            }
        }
    };
}

pub(super) use record;
