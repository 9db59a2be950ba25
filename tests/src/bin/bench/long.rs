//! A plan of 50 steps in a row, which two services serve alternately.

#![allow(non_snake_case, reason = "each step's name is its method's too")]

use pavane::prelude::*;

/// The event after `N` steps.
#[derive(Serialize, Deserialize)]
pub struct Hop<const N: usize>;

pub struct Even;
pub struct Odd;

/// Takes one entry for each pair of steps: their two names, and the numbers of the events before,
/// between and after them. Writes the events, the saga `Long`, and the handlers of both services.
macro_rules! plan {
    ($($even:ident $odd:ident $before:literal $between:literal $after:literal),*) => {
        impl Event for Hop<0> { const NAME: &str = "hop.0"; }
        $(
            impl Event for Hop<$between> { const NAME: &str = concat!("hop.", $between); }
            impl Event for Hop<$after> { const NAME: &str = concat!("hop.", $after); }
        )*

        saga! {
            pub Long {
                $(
                    $even: Hop<$before> => Hop<$between>;
                    $odd: Hop<$between> => Hop<$after>;
                )*
            }
        }

        #[pavane::handlers]
        impl Even {
            $(
                #[step(Long::$even, compensate = none)]
                fn $even(&self) -> Outcome<Hop<$between>> {
                    Ok(Hop)
                }
            )*
        }

        #[pavane::handlers]
        impl Odd {
            $(
                #[step(Long::$odd, compensate = none)]
                fn $odd(&self) -> Outcome<Hop<$after>> {
                    Ok(Hop)
                }
            )*
        }
    };
}

plan! {
    A0 B0 0 1 2, A1 B1 2 3 4, A2 B2 4 5 6, A3 B3 6 7 8, A4 B4 8 9 10,
    A5 B5 10 11 12, A6 B6 12 13 14, A7 B7 14 15 16, A8 B8 16 17 18, A9 B9 18 19 20,
    A10 B10 20 21 22, A11 B11 22 23 24, A12 B12 24 25 26, A13 B13 26 27 28, A14 B14 28 29 30,
    A15 B15 30 31 32, A16 B16 32 33 34, A17 B17 34 35 36, A18 B18 36 37 38, A19 B19 38 39 40,
    A20 B20 40 41 42, A21 B21 42 43 44, A22 B22 44 45 46, A23 B23 46 47 48, A24 B24 48 49 50
}
