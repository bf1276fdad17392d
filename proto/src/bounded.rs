//! Decodes lists that come from a peer or a file.
//!
//! An element that takes one byte to encode may take a hundred in memory, so a limit on the bytes of
//! a message is not enough: each list of more than bytes needs a limit on its length.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Visitor};

/// For `#[serde(deserialize_with = "at_most::<LIMIT, _, _>")]`. The encoding is a plain list's.
pub fn at_most<'de, const LIMIT: usize, L, D>(deserializer: D) -> Result<L, D::Error>
where
    L: IntoIterator<Item: Deserialize<'de>> + From<Vec<L::Item>>,
    D: Deserializer<'de>,
{
    deserializer.deserialize_seq(AtMost::<LIMIT, L::Item>(PhantomData)).map(L::from)
}

/// As [`at_most`], for a list that may be absent.
pub fn maybe_at_most<'de, const LIMIT: usize, T: Deserialize<'de>, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Vec<T>>, D::Error> {
    struct List<const LIMIT: usize, T>(Vec<T>);
    impl<'de, const LIMIT: usize, T: Deserialize<'de>> Deserialize<'de> for List<LIMIT, T> {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            at_most::<LIMIT, _, _>(deserializer).map(Self)
        }
    }
    Ok(Option::<List<LIMIT, T>>::deserialize(deserializer)?.map(|list| list.0))
}

struct AtMost<const LIMIT: usize, T>(PhantomData<T>);

impl<'de, const LIMIT: usize, T: Deserialize<'de>> Visitor<'de> for AtMost<LIMIT, T> {
    type Value = Vec<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "a list of at most {LIMIT}")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<Vec<T>, A::Error> {
        let claimed = elements.size_hint().unwrap_or_default();
        if claimed > LIMIT {
            return Err(A::Error::invalid_length(claimed, &self));
        }
        let mut list = Vec::with_capacity(claimed);
        while let Some(element) = elements.next_element()? {
            if list.len() == LIMIT {
                return Err(A::Error::invalid_length(LIMIT + 1, &self));
            }
            list.push(element);
        }
        Ok(list)
    }
}
