// What the model may do, and which of those actions the user must approve first.

import { tool } from "ai";
import { z } from "zod";

export const toolApproval = { refund: "user-approval" };

/** `user` comes from the user's token. Never let the model say whom a tool acts for. */
export const toolsFor = (user) => ({
  refund: tool({
    description: "Refund one of the user's orders in full.",
    inputSchema: z.object({ order: z.number().int().describe("The order's number") }),
    // A real tool checks here that the order is this user's, and that it has not been refunded yet.
    async execute({ order }) {
      console.log(`Refunding order ${order} of ${user}`);
      return { refunded: "40 EUR" };
    },
  }),
});
