%% This module sees each method on every AMQP 0-9-1 channel, which STOMP, shovels and the HTTP API use too. A crash
%% here would end a user's connection.
-module(xdelay_shim_channel).
-behaviour(rabbit_channel_interceptor).
-export([description/0, applies_to/0, init/1, intercept/3]).
-export([is_channel/0, publish_kind/0, is_reader/0, is_bunny/0, may/3]).

-record('basic.publish', {ticket, exchange, routing_key, mandatory, immediate}).
-record('basic.consume', {ticket, queue, consumer_tag, no_local, no_ack, exclusive, nowait, arguments}).
-record('queue.declare', {ticket, queue, passive, durable, exclusive, auto_delete, nowait, arguments}).

-type login() :: {VHost :: binary(), rabbit_types:user()}.

-spec description() -> [{atom(), binary()}].
description() ->
    [{description, <<"Notes the time of a delayed publish, and answers xdelay's polls">>}].

%% The broker passes every method to every interceptor. It uses this list only to refuse two interceptors that
%% name the same method, which would then break every channel.
-spec applies_to() -> [].
applies_to() ->
    [].

-spec init(rabbit_channel:channel()) -> login().
init(Channel) ->
    put({xdelay_shim, is_channel}, true),
    {rabbit_channel:get_vhost(Channel), rabbit_channel:get_user(Channel)}.

-spec intercept(Method, rabbit_types:content() | none, login()) -> {Method, rabbit_types:content() | none}.
intercept(#'basic.publish'{ticket = Ticket, exchange = Exchange} = Method, Content, {VHost, _} = Login) ->
    put({xdelay_shim, ticket}, Ticket),
    {Method, xdelay_shim_notes:on_publish(Content, {resource, VHost, exchange, Exchange}, Login)};
intercept(#'basic.consume'{queue = <<"x-delayed.", Rest/binary>>} = Method, none, _)
  when binary_part(Rest, 0, 4) =:= <<"shim">>; Rest =:= <<"expired">>; Rest =:= <<"held">> ->
    put({xdelay_shim, is_reader}, true),
    {Method, none};
intercept(#'queue.declare'{queue = <<"x-delayed.probe.", _/binary>> = Queue, passive = true,
                           arguments = [{<<"x-delayed-", Kind/binary>>, table, Counts}]} = Method,
          none, {VHost, User}) ->
    try
        xdelay_shim_poll:answer({resource, VHost, queue, Queue}, Kind, Counts, User)
    catch _:Cause ->
        logger:warning("xdelay_shim cannot answer a poll: ~0tP", [Cause, 20])
    end,
    {Method, none};
intercept(Method, Content, _) ->
    {Method, Content}.

-spec is_channel() -> boolean().
is_channel() ->
    get({xdelay_shim, is_channel}) =:= true.

%% Says what the calling channel is routing. The sidecar marks its publishes in a field that the broker ignores.
%% Another client that does so only gives up a default delay, as x-delay: 0 would.
-spec publish_kind() -> release | dry_run | other.
publish_kind() ->
    maps:get(get({xdelay_shim, ticket}), #{16#D1A7 => release, 16#D1A8 => dry_run}, other).

%% Returns true if the calling process is a channel that has consumed a queue that the shim's messages can be in.
-spec is_reader() -> boolean().
is_reader() ->
    get({xdelay_shim, is_reader}) =:= true.

%% Returns true if the calling channel's client is Bunny, which takes a negative 32-bit header for a positive one.
-spec is_bunny() -> boolean().
is_bunny() ->
    Info = fun(Key, Table, Pid) -> proplists:get_value(Key, ets:lookup_element(Table, Pid, 2)) end,
    get({xdelay_shim, product}) =:= undefined andalso put({xdelay_shim, product}, [catch rabbit_misc:table_lookup(
        Info(client_properties, connection_created, Info(connection, channel_created, self())), <<"product">>)]),
    get({xdelay_shim, product}) =:= [{longstr, <<"Bunny">>}].

-spec may(rabbit_types:user(), read | write, rabbit_types:r(atom())) -> boolean().
may(User, Permission, Resource) ->
    (catch rabbit_access_control:check_resource_access(User, Resource, Permission, #{})) =:= ok.
