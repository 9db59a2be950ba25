//! A hash of a value as serde sees it. It tells more than the value's JSON does: `Some(None)` from
//! `None`, or a set from a list.
//!
//! The order of a struct's fields, of a map's entries and of a hash set's items does not count. The
//! fingerprints of some requests are stored, so the way in which they are made must never change.

use std::fmt;

use pavane_events::__runtime::{add_field_if_secret, add_secrets_of_type};
use serde::Serialize;
use serde::ser::{self, Serializer};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// This is deeper than `serde_json` reads. Stopping here keeps the stack from overflowing.
const MAX_DEPTH: usize = 128;

/// Keeps apart values of different kinds that have the same bytes.
#[derive(Clone, Copy)]
enum Kind {
    None = 1,
    Some = 2,
    Unit = 3,
    Boolean = 4,
    Natural = 5,
    Negative = 6,
    Float = 7,
    Text = 8,
    Bytes = 9,
    List = 10,
    Map = 11,
    Variant = 12,
}

impl Kind {
    fn hash(self, bytes: &[u8]) -> u64 {
        xxh3_64_with_seed(bytes, self as u64)
    }
}

/// Stands for `None`. A struct's fingerprint leaves such a field out, so that adding an optional
/// field to the type does not change it.
const NONE: u64 = Kind::None as u64;

fn combine(first: u64, second: u64) -> u64 {
    xxh3_64_with_seed(&second.to_le_bytes(), first)
}

/// Something that JSON cannot hold.
#[derive(Debug, PartialEq)]
pub(super) struct Unwritable {
    problem: String,
    /// The fields that lead to it, innermost first.
    fields: Vec<&'static str>,
}

impl fmt::Display for Unwritable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.fields.is_empty() {
            let path: Vec<&str> = self.fields.iter().rev().copied().collect();
            write!(f, "in `{}`, ", path.join("."))?;
        }
        f.write_str(&self.problem)
    }
}

impl std::error::Error for Unwritable {}

impl ser::Error for Unwritable {
    fn custom<T: fmt::Display>(problem: T) -> Self {
        Self {
            problem: problem.to_string(),
            fields: Vec::new(),
        }
    }
}

type Result<T = u64> = std::result::Result<T, Unwritable>;

/// Whether the order of a collection's parts changes its fingerprint.
#[derive(Clone, Copy, PartialEq)]
enum Order {
    Counts,
    Ignored,
}

/// One walk over a value: how it is hashed, and what was seen on the way.
#[derive(Default)]
pub(super) struct Walk<'a> {
    counts_type_names: bool,
    ignores_order: bool,
    /// Fields of these names do not count.
    left_out: &'a [&'a str],
    depth: usize,
    is_in_key: bool,
    /// If kept: each field with its fingerprint, innermost first.
    fields: Option<Vec<(&'static str, u64)>>,
    /// The secret fields of the types that it met.
    pub secrets: Vec<&'static str>,
    /// Whether it met a set whose items are written in an order of chance.
    pub has_hash_set: bool,
}

impl<'a> Walk<'a> {
    /// For two values of one type, in one process.
    pub fn exact() -> Self {
        Self {
            counts_type_names: true,
            ..Self::default()
        }
    }

    /// Takes every list for a set, since a set of an unknown type looks like a list. It also keeps
    /// each field's fingerprint.
    pub fn lenient(left_out: &'a [&'a str]) -> Self {
        Self {
            ignores_order: true,
            left_out,
            fields: Some(Vec::new()),
            ..Self::exact()
        }
    }

    /// For a fingerprint that is stored, and so must outlive the renaming of a type.
    pub fn lasting(left_out: &'a [&'a str]) -> Self {
        Self {
            left_out,
            ..Self::default()
        }
    }

    pub fn fingerprint<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        value.serialize(self)
    }

    pub fn into_fields(self) -> Vec<(&'static str, u64)> {
        self.fields.unwrap_or_default()
    }

    /// Mixes a type's name into its hash, if names count.
    fn named(&self, name: &str, hash: u64) -> u64 {
        if self.counts_type_names {
            xxh3_64_with_seed(name.as_bytes(), hash)
        } else {
            hash
        }
    }

    fn enter(&mut self) -> Result<()> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(ser::Error::custom(
                "it is nested deeper than JSON can be read",
            ));
        }
        Ok(())
    }

    /// Begins a list, map, struct or variant. `seed` tells those apart.
    fn open(&mut self, seed: u64, order: Order) -> Result<Parts<'_, 'a>> {
        self.enter()?;
        let is_ordered = order == Order::Counts && !self.ignores_order;
        Ok(Parts {
            walk: self,
            seed,
            is_ordered,
            hash: 0,
            key: 0,
        })
    }
}

/// Serde hands over a set just as it does a list, so only the name of the type tells them apart.
fn is_hash_set<T>() -> bool {
    let name = std::any::type_name::<T>();
    let outermost = name
        .split_once('<')
        .map_or(name, |(outermost, _)| outermost);
    outermost.ends_with("HashSet") || outermost.ends_with("BinaryHeap")
}

/// Hashes each narrow number as the widest of its kind.
macro_rules! widen {
    ($($method:ident($narrow:ty) => $wide:ident),* $(,)?) => {$(
        fn $method(self, value: $narrow) -> Result {
            self.$wide(value.into())
        }
    )*};
}

impl<'w, 'a> Serializer for &'w mut Walk<'a> {
    type Ok = u64;
    type Error = Unwritable;
    type SerializeSeq = Parts<'w, 'a>;
    type SerializeTuple = Parts<'w, 'a>;
    type SerializeTupleStruct = Parts<'w, 'a>;
    type SerializeTupleVariant = Parts<'w, 'a>;
    type SerializeMap = Parts<'w, 'a>;
    type SerializeStruct = Parts<'w, 'a>;
    type SerializeStructVariant = Parts<'w, 'a>;

    widen! {
        serialize_i8(i8) => serialize_i128,
        serialize_i16(i16) => serialize_i128,
        serialize_i32(i32) => serialize_i128,
        serialize_i64(i64) => serialize_i128,
        serialize_u8(u8) => serialize_u128,
        serialize_u16(u16) => serialize_u128,
        serialize_u32(u32) => serialize_u128,
        serialize_u64(u64) => serialize_u128,
        serialize_f32(f32) => serialize_f64,
    }

    fn serialize_bool(self, value: bool) -> Result {
        Ok(Kind::Boolean.hash(&[value.into()]))
    }

    fn serialize_i128(self, value: i128) -> Result {
        let kind = if value < 0 {
            Kind::Negative
        } else {
            Kind::Natural
        };
        Ok(kind.hash(&value.to_le_bytes()))
    }

    fn serialize_u128(self, value: u128) -> Result {
        Ok(Kind::Natural.hash(&value.to_le_bytes()))
    }

    fn serialize_f64(self, value: f64) -> Result {
        if !value.is_finite() {
            return Err(ser::Error::custom("a number is NaN or infinite"));
        }
        Ok(Kind::Float.hash(&value.to_le_bytes()))
    }

    fn serialize_char(self, value: char) -> Result {
        self.serialize_str(value.encode_utf8(&mut [0; 4]))
    }

    fn serialize_str(self, value: &str) -> Result {
        // A struct that is flattened, or was turned into a `Value`, has lost its name, and its
        // fields are now keys.
        if self.is_in_key {
            add_field_if_secret(value, &mut self.secrets);
        }
        Ok(Kind::Text.hash(value.as_bytes()))
    }

    fn serialize_bytes(self, value: &[u8]) -> Result {
        Ok(Kind::Bytes.hash(value))
    }

    fn serialize_none(self) -> Result {
        Ok(NONE)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        Ok(combine(Kind::Some as u64, self.fingerprint(value)?))
    }

    fn serialize_unit(self) -> Result {
        Ok(Kind::Unit.hash(&[]))
    }

    fn serialize_unit_struct(self, name: &'static str) -> Result {
        Ok(self.named(name, Kind::Unit.hash(&[])))
    }

    fn serialize_unit_variant(self, _: &'static str, _: u32, variant: &'static str) -> Result {
        Ok(Kind::Variant.hash(variant.as_bytes()))
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        value: &T,
    ) -> Result {
        let inner = self.fingerprint(value)?;
        Ok(self.named(name, inner))
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Result {
        let mut parts = self.open(Kind::Variant.hash(variant.as_bytes()), Order::Counts)?;
        parts.item(value)?;
        parts.close()
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Parts<'w, 'a>> {
        self.open(Kind::List as u64, Order::Counts)
    }

    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Result {
        let is_set = is_hash_set::<I>();
        let order = if is_set {
            Order::Ignored
        } else {
            Order::Counts
        };
        let mut parts = self.open(Kind::List as u64, order)?;
        for (index, item) in items.into_iter().enumerate() {
            // A set of one item is always written in the same way.
            if is_set && index > 0 {
                parts.walk.has_hash_set = true;
            }
            parts.item(&item)?;
        }
        parts.close()
    }

    fn serialize_tuple(self, _: usize) -> Result<Parts<'w, 'a>> {
        self.open(Kind::List as u64, Order::Counts)
    }

    fn serialize_tuple_struct(self, name: &'static str, _: usize) -> Result<Parts<'w, 'a>> {
        self.open(self.named(name, Kind::List as u64), Order::Counts)
    }

    fn serialize_tuple_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Parts<'w, 'a>> {
        self.open(Kind::Variant.hash(variant.as_bytes()), Order::Counts)
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Parts<'w, 'a>> {
        self.open(Kind::Map as u64, Order::Ignored)
    }

    fn serialize_struct(self, name: &'static str, _: usize) -> Result<Parts<'w, 'a>> {
        add_secrets_of_type(name, &mut self.secrets);
        self.open(self.named(name, Kind::Map as u64), Order::Ignored)
    }

    fn serialize_struct_variant(
        self,
        name: &'static str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Parts<'w, 'a>> {
        add_secrets_of_type(name, &mut self.secrets);
        self.open(Kind::Variant.hash(variant.as_bytes()), Order::Ignored)
    }
}

/// The hash of the items, entries or fields that have been seen so far.
pub(super) struct Parts<'w, 'a> {
    walk: &'w mut Walk<'a>,
    seed: u64,
    is_ordered: bool,
    hash: u64,
    /// The key whose value comes next.
    key: u64,
}

impl Parts<'_, '_> {
    fn add(&mut self, part: u64) {
        self.hash = if self.is_ordered {
            combine(self.hash, part)
        } else {
            self.hash.wrapping_add(part)
        };
    }

    fn item<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        let item = self.walk.fingerprint(value)?;
        self.add(item);
        Ok(())
    }

    fn field<T: Serialize + ?Sized>(&mut self, name: &'static str, value: &T) -> Result<()> {
        if self.walk.left_out.contains(&name) {
            return Ok(());
        }
        let value = self.walk.fingerprint(value).map_err(|mut error| {
            error.fields.push(name);
            error
        })?;
        if let Some(fields) = &mut self.walk.fields {
            fields.push((name, value));
        }
        if value != NONE {
            self.add(xxh3_64_with_seed(name.as_bytes(), value));
        }
        Ok(())
    }

    fn close(self) -> Result {
        self.walk.depth -= 1;
        Ok(combine(self.seed, self.hash))
    }
}

/// Implements serde's traits for collections, which all add their parts in one of two ways.
macro_rules! parts {
    ($($kind:ident::$method:ident($($name:ident)?) => $add:ident),* $(,)?) => {$(
        impl ser::$kind for Parts<'_, '_> {
            type Ok = u64;
            type Error = Unwritable;

            fn $method<T: Serialize + ?Sized>(&mut self, $($name: &'static str,)? value: &T) -> Result<()> {
                self.$add($($name,)? value)
            }

            fn end(self) -> Result {
                self.close()
            }
        }
    )*};
}

parts! {
    SerializeSeq::serialize_element() => item,
    SerializeTuple::serialize_element() => item,
    SerializeTupleStruct::serialize_field() => item,
    SerializeTupleVariant::serialize_field() => item,
    SerializeStruct::serialize_field(name) => field,
    SerializeStructVariant::serialize_field(name) => field,
}

impl ser::SerializeMap for Parts<'_, '_> {
    type Ok = u64;
    type Error = Unwritable;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<()> {
        self.walk.is_in_key = true;
        self.key = self.walk.fingerprint(key)?;
        self.walk.is_in_key = false;
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        let value = self.walk.fingerprint(value)?;
        self.add(combine(self.key, value));
        Ok(())
    }

    fn end(self) -> Result {
        self.close()
    }
}
