//! A list of texts in one column, in a form that SQL can search as plain bytes.
//!
//! A separator stands before and after each item.

/// No UTF-8 text has this byte, and it sorts after all that a text can have.
const SEPARATOR: u8 = 0xff;

pub fn encode<'a>(items: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut list = vec![SEPARATOR];
    for item in items {
        list.extend_from_slice(item);
        list.push(SEPARATOR);
    }
    list
}

/// The items that are not empty.
pub fn decode(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    list.split(|&byte| byte == SEPARATOR)
        .filter(|item| !item.is_empty())
}

/// The bytes that a list contains if this is one of its items.
pub fn item_pattern(item: &[u8]) -> Vec<u8> {
    encode([item])
}

/// The bytes that a list contains if one of its items starts with `prefix`.
pub fn prefix_pattern(prefix: &[u8]) -> Vec<u8> {
    [&[SEPARATOR], prefix].concat()
}

/// The texts that start with `prefix` are those that sort from it up to this.
pub fn prefix_end(prefix: &[u8]) -> Vec<u8> {
    [prefix, &[SEPARATOR]].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_has_the_bytes_that_released_trackers_wrote() {
        let items: [&[u8]; 2] = [b"ann", b"bob"];
        let list = encode(items);
        assert_eq!(list, b"\xffann\xffbob\xff");
        assert_eq!(decode(&list).collect::<Vec<_>>(), items);
    }
}
