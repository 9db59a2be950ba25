include!("events.in");

saga! { Cycle { Place: Order => Placed; Reserve: Paid => Reserved; Charge: Reserved => Paid; } }
saga! { NoEmitter { Place: Order => Placed; Charge: Reserved => Paid; } }
saga! { OnRejection { Place: Order => Placed | NoStock; Charge: NoStock => Paid; } }
saga! { PastThePivot { Place: Order => Placed; Charge: Placed => Paid, pivot; Reserve: Placed => Reserved | NoStock; } }
saga! { TwoPivots { Place: Order => Placed, pivot; Charge: Placed => Paid, pivot; } }
saga! { BadDeadline(deadline = "soon") { Place: Order => Placed; } }

#[derive(Event, Serialize, Deserialize)]
struct Unnamed;

#[derive(Event, Serialize, Deserialize)]
#[event("orders.*")]
struct Wild;
