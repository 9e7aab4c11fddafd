"""The cellar's stock, and the orders that lower it."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

from examples.sommelier.cellar import Cellar
from yiemagent import AgentToolResult, BeforeToolCallContext, BeforeToolCallResult, RunContext


class Shop(Cellar):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with closing(sqlite3.connect(path)) as db, db:
            db.execute("create table if not exists orders (number integer primary key, customer, name, bottles)")

    def orders_of(self, customer: str) -> list[dict[str, Any]]:
        sql = "select number, name, bottles from orders where customer = :customer order by number desc limit 20"
        return self._query(sql, customer=customer)

    def _why_not(self, name: str, bottles: int) -> str | None:
        try:
            wine = self.check_stock(name)
        except LookupError:
            return f"We have no wine called {name}."
        if bottles < 1:
            return "An order is for one bottle or more."
        if bottles > wine["bottles"]:
            left = f"only {wine['bottles']}" if wine["bottles"] else "none"
            return f"We have {left} left of the {wine['name']}."
        return None

    def refuse_impossible_orders(self, call: BeforeToolCallContext) -> BeforeToolCallResult | None:
        """A `before_tool_call` hook, so that nobody is asked to approve an order that cannot be filled."""
        if call.tool_call.name == "place_order" and (reason := self._why_not(**call.args)):
            return BeforeToolCallResult(block=True, reason=reason)
        return None

    def place_order(
        self, name: Annotated[str, "A name from search_wines"], bottles: int, run: RunContext
    ) -> str | AgentToolResult:
        """Order bottles of a wine."""
        with closing(sqlite3.connect(self.path)) as db, db:
            db.execute("begin immediate")  # no other customer can buy between the check and the update
            if reason := self._why_not(name, bottles):
                return AgentToolResult(reason, is_error=True)
            name = self.check_stock(name)["name"]
            db.execute("update wines set bottles = bottles - ? where name = ?", (bottles, name))
            # The customer comes from the run, and never from the model.
            added = db.execute("insert into orders values (null, ?, ?, ?)", (run.deps, name, bottles))
        return f"Order #{added.lastrowid} is placed: {bottles} of the {name}."
